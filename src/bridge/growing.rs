//! Tensors that grow along one dimension, which is outermost in their memory so that spare room lies at its end.

use burn_cubecl::tensor::CubeTensor;
use burn_std::Metadata;
use burn_std::tensor::contiguous_strides;

use super::layout::copy_into;
use crate::tune::Tuner;

/// A copy has room for one more position for each this many, so a position is copied about as many times in all.
const POSITIONS_PER_SPARE: usize = 12;
/// A short tensor doubles, up to this many spare positions.
const LEAST_SPARE: usize = 16;

/// `cache` and then the one position of `new`, along `dim`. If the cache `is_alone` on its memory and has room, the
/// result shares that memory, and the cache's own elements stay as they are.
pub fn appended(cache: &CubeTensor, new: &CubeTensor, dim: usize, is_alone: bool) -> Option<CubeTensor> {
    let (mut shape, held) = (cache.meta.shape().clone(), cache.meta.shape()[dim]);
    let (position, mut strides) = (new.meta.num_elements(), contiguous_strides(new.meta.shape()).to_vec());
    (strides[dim], shape[dim]) = (position, held + 1);
    let (bytes, room) =
        (position * cache.dtype.size(), held + 1 + (held / POSITIONS_PER_SPARE).max(held.min(LEAST_SPARE)));
    let fits = room.saturating_mul(bytes) <= Tuner::of(&cache.client).hardware.max_buffer_bytes;
    // A binding is whole words.
    (bytes > 0 && bytes.is_multiple_of(4) && fits).then_some(())?;

    let is_laid_out = (0..shape.rank()).all(|it| shape[it] == 1 || cache.meta.strides()[it] == strides[it]);
    let mut buffer = cache.handle.clone();
    buffer.offset_end = None;
    let stays = is_alone && is_laid_out && buffer.size_in_used() as usize >= (held + 1) * bytes;
    let buffer = if stays { buffer } else { cache.client.empty(room * bytes) };
    let spare = buffer.size_in_used() - ((held + 1) * bytes) as u64;
    let metadata = Metadata::new(shape, strides);
    let grown =
        CubeTensor::new(cache.client.clone(), buffer.offset_end(spare), metadata, cache.device.clone(), cache.dtype);
    if !stays {
        copy_into((&grown, 0), cache, cache.meta.shape());
    }
    copy_into((&grown, held * position), new, new.meta.shape());
    Some(grown)
}
