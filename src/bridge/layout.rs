//! Copies of Burn's tensors, and which layouts Burn's own kernels can be given.
//!
//! CubeCL picks a vector width from the innermost extent and the smallest other stride. It then misreads a tensor
//! with a further stride that the width does not divide, as windows from `unfold` have.

use burn::backend::cubecl::dtype_to_storage_type;
use burn::backend::ops::FloatTensorOps;
use burn_cubecl::CubeBackend;
use burn_cubecl::kernel::{into_contiguous, untile};
use burn_cubecl::tensor::CubeTensor;
use burn_std::Metadata;
use burn_std::tensor::{contiguous_strides, is_contiguous};

use crate::kernels::copy::copy_elements;
use crate::tile::Axis;
use crate::tune::Tuner;

/// Its strides, with 0 wherever its extent is 1.
pub fn broadcast_strides(tensor: &CubeTensor) -> Vec<usize> {
    let dimensions = tensor.meta.shape().iter().zip(tensor.meta.strides().iter());
    dimensions.map(|(&extent, &stride)| if extent == 1 { 0 } else { stride }).collect()
}

/// A layout without gaps for a tensor like this `[batch, channels, ..]` one, with its channels last if this one's are.
pub fn like_image(image: &CubeTensor) -> Metadata {
    image_layout(image.meta.shape(), image)
}

/// The same for a tensor of another shape.
pub fn image_layout(shape: &[usize], like: &CubeTensor) -> Metadata {
    let own = like.meta.strides();
    let mut strides = contiguous_strides(shape).to_vec();
    if own[1] == 1 && shape[1] > 1 {
        let pixels = contiguous_strides(&shape[2..]);
        strides.splice(1.., [1].into_iter().chain(pixels.iter().map(|it| it * shape[1])));
    }
    Metadata::new(shape.to_vec(), strides)
}

/// The most elements that Burn's kernels read of this tensor at once.
pub fn widest_vector(tensor: &CubeTensor) -> usize {
    tensor.client.io_optimized_vector_sizes(tensor.dtype.size()).fold(1, usize::max)
}

/// Whether a stride misaligns no vector that CubeCL could pick. None is wider than the smallest stride.
pub fn suits_vectors(stride: usize, widest: usize) -> bool {
    stride.is_power_of_two() || stride.is_multiple_of(widest)
}

/// Whether Burn's kernels read this tensor correctly, and every view of it too.
pub fn is_readable(tensor: &CubeTensor) -> bool {
    let dimensions = tensor.meta.strides().iter().copied().zip(tensor.meta.shape().iter().copied());
    let mut moving: Vec<(usize, usize)> = dimensions.filter(|&(stride, extent)| stride > 0 && extent > 1).collect();
    moving.sort_unstable();
    let fills_its_memory = moving.windows(2).all(|pair| pair[1].0 == pair[0].0 * pair[0].1);
    let is_vectorised = moving.first().is_some_and(|(stride, _)| *stride == 1);
    !is_vectorised || fills_its_memory || moving.iter().all(|it| suits_vectors(it.0, widest_vector(tensor)))
}

/// The tensor itself if it [is readable](is_readable), and otherwise a copy.
pub fn readable(tensor: CubeTensor) -> CubeTensor {
    if tensor.meta.is_tiled() || is_readable(&tensor) { tensor } else { compact(&tensor, 1) }
}

/// In row-major order, with no gaps. One that is so already is not copied.
pub fn dense(tensor: CubeTensor) -> CubeTensor {
    into_contiguous(readable(untile(tensor)))
}

/// Whether it is laid out as a new tensor of its device is, but for any broadcast: row by row, and on CUDA with a pitch.
pub fn is_like_new(tensor: &CubeTensor) -> bool {
    let (shape, strides) = (stored_extents(tensor), tensor.meta.strides());
    is_contiguous(&shape, strides) || tensor.device.can_read_tensor(&shape.into(), strides)
}

/// A row-major tensor in another shape, if that has as many elements.
pub fn reshaped(mut tensor: CubeTensor, shape: &[usize]) -> Option<CubeTensor> {
    (tensor.is_contiguous() && tensor.meta.num_elements() == shape.iter().product::<usize>()).then_some(())?;
    *tensor.meta = Metadata::new(shape.to_vec(), contiguous_strides(shape));
    Some(tensor)
}

/// A copy, unless it is like a new tensor or the transpose of one. Some of Burn's products refuse any other.
pub fn for_burns_product(tensor: &CubeTensor) -> Option<CubeTensor> {
    (!is_like_new(tensor) && !is_like_new(&CubeBackend::float_transpose(tensor.clone()))).then(|| compact(tensor, 1))
}

/// Burn's convolutions take a bias for dense whatever its stride, and no element of an image for shared.
pub fn for_burns_convolution(tensor: CubeTensor) -> CubeTensor {
    if tensor.meta.rank() > 1 && tensor.is_nonoverlapping() { readable(tensor) } else { dense(tensor) }
}

/// A row-major copy whose rows start at multiples of `alignment`. A dimension that is broadcast stays so.
pub fn compact(tensor: &CubeTensor, alignment: usize) -> CubeTensor {
    let (shape, strides, stored) = (tensor.meta.shape(), tensor.meta.strides(), stored_extents(tensor));
    let mut padded = stored.clone();
    padded[shape.rank() - 1] = stored[shape.rank() - 1].next_multiple_of(alignment);
    let new: Vec<usize> =
        contiguous_strides(&padded).iter().zip(strides.iter()).map(|(&new, &old)| new * old.min(1)).collect();
    let copy = allocate_like(tensor, padded.iter().product(), &new);
    copy_into((&copy, 0), tensor, &stored);
    copy
}

/// Its shape, with 1 along a dimension that is broadcast.
fn stored_extents(tensor: &CubeTensor) -> Vec<usize> {
    let dimensions = tensor.meta.shape().iter().zip(tensor.meta.strides().iter());
    dimensions.map(|(&extent, &stride)| if stride == 0 { extent.min(1) } else { extent }).collect()
}

/// A copy of a vector, with a zero after its last element.
pub fn followed_by_zero(vector: &CubeTensor) -> CubeTensor {
    let (copy, tuner) = (allocate_like(vector, vector.meta.num_elements() + 1, &[1]), Tuner::of(&vector.client));
    tuner.fill(&copy.handle, 0).expect("the vector itself is within reach");
    copy_into((&copy, 0), vector, vector.meta.shape());
    copy
}

fn allocate_like(tensor: &CubeTensor, elements: usize, strides: &[usize]) -> CubeTensor {
    let buffer = tensor.client.empty((elements.max(1) * tensor.dtype.size()).next_multiple_of(4));
    let metadata = Metadata::new(tensor.meta.shape().clone(), strides.to_vec());
    CubeTensor::new(tensor.client.clone(), buffer, metadata, tensor.device.clone(), tensor.dtype)
}

/// The target is written from its element `start` on. Burn's queue turns the panic into an error for whoever reads it.
pub fn copy_into((target, start): (&CubeTensor, usize), source: &CubeTensor, extents: &[usize]) {
    let [from, to] =
        [source, target].map(|it| Axis::new(extents.iter().copied().zip(it.meta.strides().iter().copied())));
    let (tuner, sides) = (Tuner::of(&source.client), [(&source.handle, &from), (&target.handle, &to)]);
    copy_elements(&tuner, sides, start, dtype_to_storage_type(source.dtype))
        .unwrap_or_else(|refusal| panic!("a tensor of {extents:?} cannot be copied: {refusal}"));
}
