//! Integers that follow from each cell's coordinates alone, and masks that compare them.

use std::ops::RangeInclusive;

use cubecl::prelude::*;
use cubecl::server::Handle;

use crate::tile::{Axis, AxisMap, Executor, Optional, Refusal, flat_index, launch, whole};

/// A number for each cell of a tensor: `first`, plus each coordinate times its dimension's slope.
#[derive(Clone, Debug, PartialEq)]
pub struct Ramp {
    pub first: i64,
    pub slopes: Vec<i64>,
}

/// A mask is true where the numbers are within `range`, or with `is_inverted` where they are not.
pub struct Test {
    pub range: RangeInclusive<i32>,
    pub is_inverted: bool,
}

impl Ramp {
    /// This one plus `factor` times `other`.
    pub fn plus(&self, factor: i64, other: &Self) -> Option<Self> {
        let sum = |own: i64, theirs: i64| own.checked_add(theirs.checked_mul(factor)?);
        let slopes = self.slopes.iter().zip(&other.slopes).map(|(own, theirs)| sum(*own, *theirs));
        Some(Self { first: sum(self.first, other.first)?, slopes: slopes.collect::<Option<_>>()? })
    }

    /// Whether all its numbers are far enough within 32 bits that no kernel's arithmetic would wrap round.
    pub fn is_small(&self, shape: &[usize]) -> bool {
        let spans =
            self.slopes.iter().zip(shape).map(|(slope, extent)| slope.unsigned_abs().saturating_mul(*extent as u64));
        spans.fold(self.first.unsigned_abs(), u64::saturating_add) < 1 << 30
    }

    /// Fills a dense result that is not empty, with numbers that [are small](Self::is_small) or with their `test`.
    pub fn fill(
        &self,
        executor: &Executor,
        shape: &[usize],
        test: Option<&Test>,
        (result, element): (&Handle, ElemType),
    ) -> Result<(), Refusal> {
        let [rising, falling] = [1, -1].map(|sign| {
            Axis::new(shape.iter().zip(&self.slopes).map(|(extent, slope)| (*extent, (sign * slope).max(0) as usize)))
        });
        let (on, address) = (executor.flat(rising.extent()), executor.hardware.address_type(rising.extent())?);
        let test = test.map(|it| BoundsLaunch::new(*it.range.start(), *it.range.end(), it.is_inverted.into())).into();
        let (result, first) = (whole(result, element), self.first as i32);
        // SAFETY: the length is the buffer's own, and the kernel stops at the axes' extent.
        unsafe {
            launch!(on, fill_by_position(address, result, rising.argument(), falling.argument(), first, test, element))
        };
        Ok(())
    }
}

#[derive(CubeType, CubeLaunch)]
struct Bounds {
    least: i32,
    most: i32,
    inverted: i32,
}

#[cube(launch, launch_unchecked, address_type = "dynamic")]
fn fill_by_position<E: Numeric>(
    result: &mut [E],
    rising: &AxisMap,
    falling: &AxisMap,
    first: i32,
    test: &Optional<Bounds>,
    #[define(E)] _type: ElemType,
) {
    let cell = flat_index();
    if cell < rising.extent {
        let mut number = first + rising.offset(cell) as i32 - falling.offset(cell) as i32;
        #[comptime]
        if let ComptimeOption::Some(bounds) = &test.value {
            number = i32::cast_from((bounds.least <= number) & (number <= bounds.most)) ^ bounds.inverted;
        }
        result[cell] = E::cast_from(number);
    }
}
