//! Writes new keys and values into a cache, each sequence's after its own last.

use cubecl::prelude::*;
use cubecl::server::Handle;

use super::Heads;
use crate::tile::{Axis, AxisMap, Executor, ReadOnly, Refusal, flat_index, launch};

/// Each pair is a cache of `capacity` positions, and its new ones with their shape. The [spans](super::Scores::spans)
/// are those that the new positions' queries will have.
pub fn append(
    executor: &Executor,
    pairs: [(&Heads, &Heads, [usize; 4]); 2],
    capacity: usize,
    spans: &Handle,
) -> Result<(), Refusal> {
    let count = |shape: &[usize; 4]| shape.iter().product::<usize>();
    let range = pairs.iter().map(|(cache, new, shape)| cache.len().max(new.len()).max(count(shape))).sum();
    let (address, stored) = (executor.hardware.address_type(range)?, pairs[0].0.stored);
    let ([batch, _, added, _], most) = (pairs[0].2, count(&pairs[0].2).max(count(&pairs[1].2)));
    let [keys, values] = pairs.map(|(cache, new, shape)| {
        let axis = |strides: [usize; 4]| Axis::new(shape.map(|it| it.max(1)).into_iter().zip(strides)).argument();
        let (from, to) = (axis(new.strides), axis(cache.strides));
        let (sequence, position) = (axis([1, 0, 0, 0]), axis([0, 0, 1, 0]));
        TransferLaunch::new(
            new.argument(),
            cache.argument(),
            from,
            to,
            sequence,
            position,
            count(&shape),
            cache.strides[2],
        )
    });
    if most > 0 {
        // SAFETY: the spans have two words for each sequence, and no position at or past the capacity is written.
        unsafe {
            let spans = BufferArg::from_raw_parts(spans.clone(), 2 * batch);
            launch!(executor.flat(most), append_to_cache(address, keys, values, spans, added, capacity, stored));
        }
    }
    Ok(())
}

#[derive(CubeType, CubeLaunch)]
struct Transfer<E: Numeric> {
    new: ReadOnly<Box<[E]>>,
    cache: Box<[E]>,
    /// From an element's row-major index to its places, its sequence, and its position among the new ones.
    from: AxisMap,
    to: AxisMap,
    sequence: AxisMap,
    position: AxisMap,
    count: usize,
    position_stride: usize,
}

#[cube]
impl<E: Numeric> Transfer<E> {
    fn copy(&mut self, index: usize, spans: &[u32], added: usize, capacity: usize) {
        if index < self.count {
            let at = 2 * self.sequence.offset(index);
            let (end, start) = (min(spans[at] as usize, capacity), min(spans[at + 1] as usize - added, capacity));
            if start + self.position.offset(index) < end {
                self.cache[self.to.offset(index) + start * self.position_stride] =
                    self.new.inner[self.from.offset(index)];
            }
        }
    }
}

#[cube(launch, launch_unchecked, address_type = "dynamic")]
fn append_to_cache<E: Numeric>(
    keys: &mut Transfer<E>,
    values: &mut Transfer<E>,
    spans: &[u32],
    added: usize,
    capacity: usize,
    #[define(E)] _type: ElemType,
) {
    keys.copy(flat_index(), spans, added, capacity);
    values.copy(flat_index(), spans, added, capacity);
}
