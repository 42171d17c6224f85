use cubecl::prelude::*;

/// One physical dimension that carries a digit of a logical axis.
#[derive(CubeType, CubeLaunch, Clone, Copy, Debug, PartialEq, Eq)]
pub struct Carrier {
    pub extent: usize,
    pub stride: usize,
}

/// A logical axis, as the dimensions that carry it, innermost first.
///
/// Its extent is the product of theirs, and a coordinate's offset is the sum of its digits times
/// their strides. A stride of 0 broadcasts.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Axis {
    carriers: Vec<Carrier>,
}

impl Axis {
    /// From `(extent, stride)` pairs, outermost first. Dimensions of extent 1 vanish, and those that
    /// continue one another become one, since each further carrier costs the device a division.
    pub fn new(dimensions: impl DoubleEndedIterator<Item = (usize, usize)>) -> Self {
        let mut carriers: Vec<Carrier> = Vec::new();
        for (extent, stride) in dimensions.rev().filter(|(extent, _)| *extent != 1) {
            match carriers.last_mut() {
                Some(inner) if inner.extent * inner.stride == stride => inner.extent *= extent,
                _ => carriers.push(Carrier { extent, stride }),
            }
        }
        Self { carriers }
    }

    pub fn extent(&self) -> usize {
        self.carriers.iter().map(|it| it.extent).product()
    }

    /// The distance between neighbouring coordinates, if it is the same everywhere.
    pub fn stride(&self) -> Option<usize> {
        match self.carriers.as_slice() {
            [] => Some(0),
            [only] => Some(only.stride),
            _ => None,
        }
    }

    pub fn offset(&self, mut coordinate: usize) -> usize {
        let mut offset = 0;
        for carrier in &self.carriers {
            offset += coordinate % carrier.extent * carrier.stride;
            coordinate /= carrier.extent;
        }
        offset
    }

    /// The smallest move through memory along this axis; an axis that does not move has none.
    fn pace(&self) -> usize {
        self.carriers.first().map(|it| it.stride).filter(|stride| *stride > 0).unwrap_or(usize::MAX)
    }

    fn is_aligned(&self, width: usize) -> bool {
        self.carriers.iter().all(|it| it.stride.is_multiple_of(width))
    }

    /// Whether each aligned run of `width` coordinates is one aligned line. The last run may hang
    /// over the end, unless a further carrier continues the axis there.
    fn holds_lines(&self, width: usize) -> bool {
        self.carriers.split_first().is_some_and(|(inner, outer)| {
            inner.stride == 1
                && (outer.is_empty() || inner.extent.is_multiple_of(width))
                && outer.iter().all(|it| it.stride.is_multiple_of(width))
        })
    }

    /// An axis of extent 1 keeps one carrier, so that it shares its kernel with longer ones.
    pub fn argument(&self) -> AxisMapLaunch {
        let still = [Carrier { extent: 1, stride: 0 }];
        let carriers = if self.carriers.is_empty() { &still[..] } else { &self.carriers };
        let carriers = carriers.iter().map(|it| CarrierLaunch::new(it.extent, it.stride));
        AxisMapLaunch::new(self.extent(), carriers.collect())
    }
}

/// Maps an operand's axes onto its buffer. `free` is whichever of `m` and `n` the operand has.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Projection {
    pub batch: Axis,
    pub free: Axis,
    pub k: Axis,
}

impl Projection {
    /// The projection of a fold whose rows are the dimensions `kept` and whose terms are along `folded`.
    pub fn of_fold(shape: &[usize], strides: &[usize], kept: &[usize], folded: &[usize]) -> Self {
        let axis = |dimensions: &[usize]| Axis::new(dimensions.iter().map(|&dim| (shape[dim], strides[dim])));
        Self { batch: Axis::default(), free: axis(kept), k: axis(folded) }
    }

    /// The widest line, up to `most`, that tiles `k` or the free axis with nothing hanging over.
    pub fn whole_lines(&self, along_k: bool, most: usize) -> usize {
        let (inner, outer) = if along_k { (&self.k, &self.free) } else { (&self.free, &self.k) };
        widest(most, |width| {
            inner.holds_lines(width) && inner.extent().is_multiple_of(width) && outer.is_aligned(width)
        })
    }

    /// Whether memory runs along `k` rather than along the free axis.
    pub fn runs_along_k(&self) -> bool {
        self.k.pace() <= self.free.pace()
    }

    /// The axis that memory runs along, then the other.
    pub fn inner_and_outer(&self) -> (&Axis, &Axis) {
        if self.runs_along_k() { (&self.k, &self.free) } else { (&self.free, &self.k) }
    }

    /// One past the largest offset of a non-empty operand.
    pub fn span(&self) -> usize {
        let last = |axis: &Axis| axis.offset(axis.extent() - 1);
        last(&self.batch) + last(&self.free) + last(&self.k) + 1
    }

    /// The widest line, up to `most`, that reads this operand from a buffer of `len` elements.
    pub fn line_width(&self, most: usize, len: usize) -> usize {
        let (inner, outer) = self.inner_and_outer();
        widest(most, |width| {
            inner.holds_lines(width)
                && outer.is_aligned(width)
                && self.batch.is_aligned(width)
                && self.span().next_multiple_of(width) <= len
        })
    }
}

fn widest(most: usize, fits: impl Fn(usize) -> bool) -> usize {
    (1..=most.ilog2()).rev().map(|power| 1 << power).find(|width| fits(*width)).unwrap_or(1)
}

/// An [`Axis`] on the device.
#[derive(CubeType, CubeLaunch)]
pub struct AxisMap {
    pub extent: usize,
    carriers: Sequence<Carrier>,
}

#[cube]
impl AxisMap {
    pub fn offset(&self, coordinate: usize) -> usize {
        let outermost = comptime![self.carriers.len() - 1];
        let mut rest = coordinate;
        let mut offset = 0usize;
        #[unroll]
        for i in 0..outermost {
            let carrier = self.carriers.index(i);
            offset += rest % carrier.extent * carrier.stride;
            rest /= carrier.extent;
        }
        offset + rest * self.carriers.index(outermost).stride
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn axis<const N: usize>(dimensions: [(usize, usize); N]) -> Axis {
        Axis::new(dimensions.into_iter())
    }

    #[test]
    fn an_offset_jumps_where_a_carrier_ends() {
        let heads = axis([(2, 100), (1, 7), (3, 8)]);
        assert_eq!((0..heads.extent()).map(|it| heads.offset(it)).collect::<Vec<_>>(), [0, 8, 16, 100, 108, 116]);
        assert_eq!(heads.stride(), None);
        assert_eq!(axis([(2, 24), (3, 8)]), axis([(6, 8)]));
    }

    #[test]
    fn ragged_rows_keep_their_lines_if_pitch_and_buffer_allow() {
        let rows = |pitch| Projection { batch: axis([]), free: axis([(5, pitch)]), k: axis([(29, 1)]) };
        assert_eq!(rows(32).line_width(4, 160), 4);
        assert_eq!(rows(30).line_width(4, 160), 2);
        assert_eq!(rows(29).line_width(4, 160), 1);
        assert_eq!(rows(32).line_width(4, 157), 1, "the last line would pass the buffer's end");
    }
}
