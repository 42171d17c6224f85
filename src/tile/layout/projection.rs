use super::Axis;

/// The two ends of a dimension that a window slides along. What lies beyond them reads as zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Border {
    /// Positions before the first that holds an element.
    pub before: usize,
    pub extent: usize,
}

/// Maps an operand's axes onto its buffer. `free` is whichever of `m` and `n` the operand has.
#[derive(Clone, Debug, Default, PartialEq, Eq, derive_new::new)]
pub struct Projection {
    pub batch: Axis,
    pub free: Axis,
    pub k: Axis,
    /// What the axes' offsets count from. A window that begins in its padding begins before the buffer.
    #[new(default)]
    pub start: isize,
    #[new(default)]
    pub borders: Vec<Border>,
}

impl Projection {
    /// The projection of a row reduction whose rows are the dimensions `kept` and whose terms are along `folded`.
    pub fn of_rows(shape: &[usize], strides: &[usize], kept: &[usize], reduced: &[usize]) -> Self {
        let axis = |dimensions: &[usize]| Axis::new(dimensions.iter().map(|&dim| (shape[dim], strides[dim])));
        Self::new(Axis::default(), axis(kept), axis(reduced))
    }

    pub fn transposed(self) -> Self {
        Self { free: self.k, k: self.free, ..self }
    }

    /// The widest line, up to `most`, that tiles `k` or the free axis with nothing hanging over.
    pub fn whole_lines(&self, along_k: bool, most: usize) -> usize {
        whole_lines(if along_k { [&self.k, &self.free] } else { [&self.free, &self.k] }, most)
    }

    /// The largest offset that a kernel adds up for a non-empty operand, before [`Self::start`] brings it back.
    pub fn span(&self) -> usize {
        [&self.batch, &self.free, &self.k].map(Axis::last_offset).into_iter().fold(0, usize::saturating_add)
    }

    /// The power of two nearest below the number of coordinates that fall on one element.
    pub fn overlap(&self) -> usize {
        let coordinates =
            [&self.batch, &self.free, &self.k].map(Axis::extent).into_iter().fold(1, usize::saturating_mul);
        1 << (coordinates / self.span().saturating_add(1)).max(1).ilog2()
    }

    /// Whether memory runs along `k` rather than along the free axis.
    pub fn runs_along_k(&self) -> bool {
        self.k.pace() <= self.free.pace()
    }

    /// The axis that memory runs along, then the other.
    pub fn inner_and_outer(&self) -> (&Axis, &Axis) {
        if self.runs_along_k() { (&self.k, &self.free) } else { (&self.free, &self.k) }
    }

    /// The widest line, up to `most`, that reads a non-empty operand from a buffer of `len` elements.
    pub fn line_width(&self, most: usize, len: usize) -> usize {
        let (inner, outer) = self.inner_and_outer();
        let end = self.span().saturating_add_signed(self.start + 1);
        widest(most, |width| {
            inner.holds_lines(width)
                && outer.is_aligned(width)
                && self.batch.is_aligned(width)
                && self.start.unsigned_abs().is_multiple_of(width)
                && (inner.extent().is_multiple_of(width) || end.next_multiple_of(width) <= len)
        })
    }
}

/// The widest line, up to `most`, that tiles `inner` with nothing hanging over, at every coordinate of `outer`.
pub fn whole_lines([inner, outer]: [&Axis; 2], most: usize) -> usize {
    widest(most, |width| inner.holds_lines(width) && inner.extent().is_multiple_of(width) && outer.is_aligned(width))
}

fn widest(most: usize, fits: impl Fn(usize) -> bool) -> usize {
    (1..=most.ilog2()).rev().map(|power| 1 << power).find(|width| fits(*width)).unwrap_or(1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ragged_rows_keep_their_lines_if_pitch_and_buffer_allow() {
        let rows = |pitch| Projection::new(Axis::default(), Axis::new([(5, pitch)]), Axis::new([(29, 1)]));
        assert_eq!(rows(32).line_width(4, 160), 4);
        assert_eq!(rows(30).line_width(4, 160), 2);
        assert_eq!(rows(29).line_width(4, 160), 1);
        assert_eq!(rows(32).line_width(4, 157), 1, "the last line would pass the buffer's end");
    }
}
