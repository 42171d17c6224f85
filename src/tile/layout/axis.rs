//! A logical axis and the physical dimensions that carry it, on the host and on the device.

use cubecl::prelude::*;
use cubecl::std::FastDivmod;

use super::Many;

/// One physical dimension that carries a digit of a logical axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Carrier {
    pub extent: usize,
    pub stride: usize,
    /// Whether the digit counts down through memory.
    pub reversed: bool,
    /// The [`Border`](super::Border) that the digit moves towards, and how far at each step.
    pub slide: Option<(usize, usize)>,
}

impl From<(usize, usize)> for Carrier {
    fn from((extent, stride): (usize, usize)) -> Self {
        Self { extent, stride, reversed: false, slide: None }
    }
}

impl Carrier {
    fn is_plain(&self) -> bool {
        !self.reversed && self.slide.is_none()
    }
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
    /// From carriers or `(extent, stride)` pairs, outermost first. Dimensions of extent 1 vanish, and those
    /// that continue one another become one, since each further carrier costs the device a division.
    pub fn new(dimensions: impl IntoIterator<Item: Into<Carrier>, IntoIter: DoubleEndedIterator>) -> Self {
        let mut carriers: Vec<Carrier> = Vec::new();
        for outer in dimensions.into_iter().rev().map(Into::into).filter(|it: &Carrier| it.extent != 1) {
            match carriers.last_mut() {
                Some(inner) if inner.is_plain() && outer.is_plain() && inner.extent * inner.stride == outer.stride => {
                    inner.extent = inner.extent.saturating_mul(outer.extent);
                }
                _ => carriers.push(outer),
            }
        }
        Self { carriers }
    }

    /// Outermost first.
    pub fn carriers(&self) -> impl DoubleEndedIterator<Item = Carrier> {
        self.carriers.iter().rev().copied()
    }

    pub fn extent(&self) -> usize {
        self.carriers.iter().fold(1, |all, it| all.saturating_mul(it.extent))
    }

    /// The distance between neighbouring coordinates, if it is the same everywhere.
    pub fn stride(&self) -> Option<usize> {
        match self.carriers.as_slice() {
            [] => Some(0),
            [only] if only.is_plain() => Some(only.stride),
            _ => None,
        }
    }

    /// Whether moving on by `step` coordinates always moves the same distance through memory.
    pub fn steps_evenly(&self, step: usize) -> bool {
        let period: usize = self.carriers.iter().rev().skip(1).map(|it| it.extent).product();
        self.carriers.iter().all(Carrier::is_plain) && step.is_multiple_of(period)
    }

    /// The largest offset, which means nothing for an empty axis.
    pub fn last_offset(&self) -> usize {
        self.carriers.iter().map(|it| it.extent.saturating_sub(1) * it.stride).sum()
    }

    /// The smallest move through memory along this axis; an axis that does not move has none.
    pub fn pace(&self) -> usize {
        self.carriers.first().map(|it| it.stride).filter(|stride| *stride > 0).unwrap_or(usize::MAX)
    }

    pub fn is_aligned(&self, width: usize) -> bool {
        self.carriers.iter().all(|it| it.stride.is_multiple_of(width))
    }

    /// Whether each aligned run of `width` coordinates is one aligned line. The last run may hang
    /// over the end, unless a further carrier continues the axis there.
    pub fn holds_lines(&self, width: usize) -> bool {
        self.carriers.split_first().is_some_and(|(inner, outer)| {
            inner.stride == 1
                && inner.is_plain()
                && (outer.is_empty() || inner.extent.is_multiple_of(width))
                && outer.iter().all(|it| it.stride.is_multiple_of(width))
        })
    }

    /// An axis of extent 1 keeps one carrier, so that it shares its kernel with longer ones.
    pub fn argument(&self) -> AxisMapLaunch {
        let still = [Carrier::from((1, 0))];
        let carriers = if self.carriers.is_empty() { &still[..] } else { &self.carriers };
        let slides = carriers.iter().enumerate().filter_map(|(digit, it)| Some((digit, it.slide?)));
        AxisMapLaunch::new(
            self.extent(),
            carriers.iter().map(|it| DigitLaunch::new(it.extent, it.stride, it.reversed)).collect(),
            carriers[..carriers.len() - 1].iter().map(|it| it.extent).collect(),
            slides.map(|(digit, (border, step))| SlideLaunch::new(step, digit, border)).collect(),
        )
    }
}

#[derive(CubeType, CubeLaunch)]
pub struct Digit {
    extent: usize,
    stride: usize,
    #[cube(comptime)]
    reversed: bool,
}

#[derive(CubeType, CubeLaunch)]
pub struct Slide {
    step: usize,
    #[cube(comptime)]
    digit: usize,
    #[cube(comptime)]
    border: usize,
}

/// What a coordinate adds to an element's offset, and to its position between each pair of borders.
#[derive(CubeType)]
pub struct Displacement {
    pub offset: usize,
    pub positions: Sequence<usize>,
}

/// A coordinate that moves in equal steps, both as digits.
#[derive(CubeType)]
pub struct Cursor {
    digits: Array<usize>,
    step: Sequence<usize>,
}

#[cube]
impl Cursor {
    /// Its coordinate, on an axis of one carrier.
    pub fn innermost(&self) -> usize {
        self.digits[0]
    }
}

/// An [`Axis`] on the device.
#[derive(CubeType, CubeLaunch)]
pub struct AxisMap {
    pub extent: usize,
    digits: Sequence<Digit>,
    /// The extents of all digits but the outermost.
    radices: Sequence<FastDivmod<usize>>,
    slides: Many<Slide>,
}

#[cube]
impl AxisMap {
    pub fn offset(&self, coordinate: usize) -> usize {
        self.displacement(coordinate, 0usize).offset
    }

    pub fn displacement(&self, coordinate: usize, #[comptime] borders: usize) -> Displacement {
        self.weigh(&self.digits_of(coordinate), borders)
    }

    /// A cursor at `start`, which [`Self::advance`] moves by `step`.
    pub fn cursor(&self, start: usize, step: usize) -> Cursor {
        let first = self.digits_of(start);
        let mut digits = Array::new(comptime![self.digits.len()]);
        #[unroll]
        for nth in 0..self.digits.len() {
            digits[nth] = first[nth];
        }
        Cursor { digits, step: self.digits_of(step) }
    }

    /// Adds digit by digit with a carry, so that a loop needs no division.
    pub fn advance(&self, cursor: &mut Cursor) {
        let outermost = comptime![self.radices.len()];
        let mut carry = 0usize;
        #[unroll]
        for nth in 0..outermost {
            let (sum, extent) = (cursor.digits[nth] + cursor.step[nth] + carry, self.digits.index(nth).extent);
            carry = usize::cast_from(sum >= extent);
            cursor.digits[nth] = select(sum >= extent, sum - extent, sum);
        }
        cursor.digits[outermost] += cursor.step[outermost] + carry;
    }

    pub fn displacement_at(&self, cursor: &Cursor, #[comptime] borders: usize) -> Displacement {
        let mut digits = Sequence::new();
        #[unroll]
        for nth in 0..self.digits.len() {
            digits.push(cursor.digits[nth]);
        }
        self.weigh(&digits, borders)
    }

    fn digits_of(&self, coordinate: usize) -> Sequence<usize> {
        let mut rests = Sequence::<usize>::new();
        let mut digits = Sequence::<usize>::new();
        rests.push(coordinate);
        #[unroll]
        for nth in 0..self.radices.len() {
            let (rest, digit) = self.radices.index(nth).div_mod(rests[nth]);
            rests.push(rest);
            digits.push(digit);
        }
        digits.push(rests[comptime![self.radices.len()]]);
        digits
    }

    fn weigh(&self, digits: &Sequence<usize>, #[comptime] borders: usize) -> Displacement {
        let mut offset = 0usize;
        #[unroll]
        for nth in 0..self.digits.len() {
            let digit = self.digits.index(nth);
            if comptime![digit.reversed] {
                offset += (digit.extent - 1 - digits[nth]) * digit.stride;
            } else {
                offset += digits[nth] * digit.stride;
            }
        }
        let mut positions = Sequence::new();
        #[unroll]
        for border in 0..borders {
            let mut position = 0usize;
            #[unroll]
            for nth in 0..self.slides.len() {
                let slide = self.slides.index(nth);
                if comptime![slide.border == border] {
                    position += digits[comptime![slide.digit]] * slide.step;
                }
            }
            positions.push(position);
        }
        Displacement { offset, positions }
    }
}

#[cfg(test)]
mod tests;
