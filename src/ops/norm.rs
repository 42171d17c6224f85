mod op;

use burn::tensor::Tensor;
pub(super) use op::Normalise;

use super::dispatch::{Call, or_panic};
use super::dropout;
use crate::Error;
use crate::bridge::norm::Kind;

/// Layer norm over the last dimension, in one kernel. Statistics are f32 whatever the type, and the
/// backward pass keeps three of them a token beside the input.
///
/// ```
/// use burn::prelude::*;
///
/// let device = Device::default();
/// let x = Tensor::<2>::from_data([[1.0, 5.0]], &device);
/// let y = burn_tile::ops::layer_norm(x, Tensor::ones([2], &device), None, 0.0);
/// assert_eq!(y.into_data().iter().collect::<Vec<f32>>(), [-1.0, 1.0]);
/// ```
///
/// # Panics
/// Where [`try_layer_norm`] gives an error.
#[track_caller]
pub fn layer_norm<const D: usize>(
    input: Tensor<D>,
    gamma: Tensor<1>,
    beta: Option<Tensor<1>>,
    epsilon: f64,
) -> Tensor<D> {
    or_panic(try_layer_norm(input, gamma, beta, epsilon))
}

/// [`layer_norm`], with an error in place of a panic.
///
/// # Errors
/// [`Error::Operands`] if a parameter is not as long as the last dimension, [`Error::Option`] if `epsilon` is not
/// finite, and otherwise as [`try_matmul`](super::try_matmul).
pub fn try_layer_norm<const D: usize>(
    input: Tensor<D>,
    gamma: Tensor<1>,
    beta: Option<Tensor<1>>,
    epsilon: f64,
) -> Result<Tensor<D>, Error> {
    Ok(normalise(Normalise::new(Kind::Layer, epsilon), (input, None), [Some(gamma), beta])?.result())
}

/// RMS norm over the last dimension, like [`layer_norm`].
///
/// # Panics
/// Where [`try_rms_norm`] gives an error.
#[track_caller]
pub fn rms_norm<const D: usize>(input: Tensor<D>, gamma: Tensor<1>, epsilon: f64) -> Tensor<D> {
    or_panic(try_rms_norm(input, gamma, epsilon))
}

/// [`rms_norm`], with an error in place of a panic.
///
/// # Errors
/// As [`try_layer_norm`].
pub fn try_rms_norm<const D: usize>(input: Tensor<D>, gamma: Tensor<1>, epsilon: f64) -> Result<Tensor<D>, Error> {
    Ok(normalise(Normalise::new(Kind::Rms, epsilon), (input, None), [Some(gamma), None])?.result())
}

/// The [`layer_norm`] of `input + residual`, and that sum, from one kernel. Both are differentiable.
///
/// # Errors
/// [`Error::Operands`] if the residual is not shaped like the input, and otherwise as [`try_layer_norm`].
pub fn add_layer_norm<const D: usize>(
    input: Tensor<D>,
    residual: Tensor<D>,
    gamma: Tensor<1>,
    beta: Option<Tensor<1>>,
    epsilon: f64,
) -> Result<(Tensor<D>, Tensor<D>), Error> {
    dropout_add_layer_norm(input, 0.0, residual, gamma, beta, epsilon)
}

/// The [`rms_norm`] of `input + residual`, and that sum.
///
/// # Errors
/// As [`add_layer_norm`].
pub fn add_rms_norm<const D: usize>(
    input: Tensor<D>,
    residual: Tensor<D>,
    gamma: Tensor<1>,
    epsilon: f64,
) -> Result<(Tensor<D>, Tensor<D>), Error> {
    normalise(Normalise::new(Kind::Rms, epsilon), (input, Some(residual)), [Some(gamma), None]).map(with_sum)
}

/// [`add_layer_norm`] with dropout on `input`: each value is dropped with this `probability`, and the rest are scaled up.
/// No mask is stored, since the backward pass makes it again from a seed. `Device::seed` decides that seed.
///
/// # Errors
/// [`Error::Option`] unless the probability is from 0 to below 1, and otherwise as [`add_layer_norm`].
pub fn dropout_add_layer_norm<const D: usize>(
    input: Tensor<D>,
    probability: f64,
    residual: Tensor<D>,
    gamma: Tensor<1>,
    beta: Option<Tensor<1>>,
    epsilon: f64,
) -> Result<(Tensor<D>, Tensor<D>), Error> {
    let op = Normalise { dropout: (probability != 0.0).then_some(probability), ..Normalise::new(Kind::Layer, epsilon) };
    normalise(op, (input, Some(residual)), [Some(gamma), beta]).map(with_sum)
}

/// What [`batch_norm`] gives.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct BatchNormOutput<const D: usize> {
    /// The normalised input.
    pub output: Tensor<D>,
    /// Each channel's, in gamma's type. No gradient passes through it.
    pub mean: Tensor<1>,
    /// The same. It is divided by the count of values, as Burn's is.
    pub variance: Tensor<1>,
}

/// Burn's `batch_norm_train` of `[batch, channels, ..]`, in one kernel each way. The channels may lie first or last in
/// memory, and the result's lie as the input's do.
///
/// ```
/// use burn::prelude::*;
///
/// let device = Device::default();
/// let x = Tensor::<2>::from_data([[1.0], [5.0]], &device);
/// let norm = burn_tile::ops::batch_norm(x, Tensor::ones([1], &device), Tensor::zeros([1], &device), 0.0)?;
/// assert_eq!(norm.output.into_data().iter().collect::<Vec<f32>>(), [-1.0, 1.0]);
/// assert_eq!(norm.variance.into_scalar::<f32>(), 4.0);
/// # Ok::<(), burn_tile::Error>(())
/// ```
///
/// # Errors
/// [`Error::Shape`] if the input has no dimension of channels or no value, and otherwise as [`try_layer_norm`].
pub fn batch_norm<const D: usize>(
    input: Tensor<D>,
    gamma: Tensor<1>,
    beta: Tensor<1>,
    epsilon: f64,
) -> Result<BatchNormOutput<D>, Error> {
    let mut results =
        normalise(Normalise::new(Kind::Batch, epsilon), (input, None), [Some(gamma), Some(beta)])?.results::<D>();
    let [mean, variance] = [(); 2].map(|()| Tensor::from_dispatch(results.remove(1)).detach());
    Ok(BatchNormOutput { output: Tensor::from_dispatch(results.remove(0)), mean, variance })
}

/// Normalises each sample of `[batch, channels, ..]` in `groups` runs of channels, as Burn's `GroupNorm` does.
/// `affine` is gamma and beta. Channels may lie first or last, as for [`batch_norm`].
///
/// # Errors
/// [`Error::Shape`] unless the groups divide the channels, and otherwise as [`try_layer_norm`].
pub fn group_norm<const D: usize>(
    input: Tensor<D>,
    groups: usize,
    affine: Option<(Tensor<1>, Tensor<1>)>,
    epsilon: f64,
) -> Result<Tensor<D>, Error> {
    Ok(normalise(Normalise::new(Kind::Groups(groups), epsilon), (input, None), affine.unzip().into())?.result())
}

fn normalise<const D: usize>(
    op: Normalise,
    (input, residual): (Tensor<D>, Option<Tensor<D>>),
    parameters: [Option<Tensor<1>>; 2],
) -> Result<Call<Normalise>, Error> {
    let (seed, op) = (op.dropout.map(|_| dropout::seed(&input.device())), Normalise { adds: residual.is_some(), ..op });
    let parameters = parameters.into_iter().flatten().map(Tensor::into_dispatch);
    Call::new(op, [input].into_iter().chain(residual).map(Tensor::into_dispatch).chain(parameters).chain(seed))
}

fn with_sum<const D: usize>(call: Call<Normalise>) -> (Tensor<D>, Tensor<D>) {
    let mut results = call.results::<D>();
    (Tensor::from_dispatch(results.remove(0)), Tensor::from_dispatch(results.remove(0)))
}
