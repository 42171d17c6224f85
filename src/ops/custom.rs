use std::fmt;
use std::marker::PhantomData;

use burn::backend::DispatchTensor;
use burn::tensor::Tensor;
use burn_cubecl::tensor::CubeTensor;
use serde::Serialize;

use super::dispatch::{Call, Check, Gradients, Named, OnKernels, Op, Outline, Saved, Spec};
use crate::bridge::{checked_element, compute, dense_tensor, strided};
use crate::kernels::custom::Contraction;
use crate::tile::{Axis, Kernel, Operand, Projection, Role, Rows, Space};
use crate::tune::{Tunable, Tuner};
use crate::{Error, Reason};

/// With the result, stream-K's two buffers and the scalars, that is the eight bindings that WebGPU grants.
const NAMES: [&str; 4] = ["operand 0", "operand 1", "operand 2", "operand 3"];

/// Makes a [`Kernel`] a differentiable function, which [`custom`] calls.
///
/// This one gives the L1 distance from each row of one matrix to each column of another:
///
/// ```
/// use burn::prelude::{Device, Tensor};
/// use burn_tile::ops::{self, Custom};
/// use burn_tile::tile::cubecl::{self, prelude::*};
/// use burn_tile::tile::{Kernel, Operands, Role, Tile};
///
/// struct Distance;
///
/// #[cube]
/// impl Kernel for Distance {
///     fn add_terms(tile: &mut Tile, operands: &Operands) {
///         #[unroll]
///         for i in 0..tile.rows() {
///             #[unroll]
///             for j in 0..tile.columns() {
///                 tile.add(i, j, (operands.value(0usize, i) - operands.value(1usize, j)).abs());
///             }
///         }
///     }
/// }
///
/// fn differences(operands: &[Tensor<2>]) -> Tensor<3> {
///     operands[0].clone().unsqueeze_dim::<3>(2) - operands[1].clone().unsqueeze()
/// }
///
/// impl Custom for Distance {
///     const NAME: &str = "distance";
///     const ROLES: &[Role] = &[Role::Rows, Role::Columns];
///
///     fn on_burn(operands: &[Tensor<2>]) -> Tensor<2> {
///         differences(operands).abs().sum_dim(1).squeeze_dim(1)
///     }
///
///     fn gradient(nth: usize, operands: &[Tensor<2>], output: Tensor<2>) -> Tensor<2> {
///         let terms = differences(operands).sign() * output.unsqueeze_dim(1);
///         if nth == 0 { terms.sum_dim(2).squeeze_dim(2) } else { -terms.sum_dim(0).squeeze_dim(0) }
///     }
/// }
///
/// let device = Device::default();
/// let distances = ops::custom::<Distance>(&[Tensor::zeros([2, 1000], &device), Tensor::ones([1000, 3], &device)])?;
/// assert_eq!(distances.mean().into_scalar::<f32>(), 1000.0);
/// # Ok::<(), burn_tile::Error>(())
/// ```
pub trait Custom: Kernel {
    /// Names it in the [report](crate::report()) and in the store of tuned plans.
    const NAME: &'static str;

    /// The role of each operand. There are one to four, and a result's extent that none gives is 1.
    const ROLES: &'static [Role];

    /// The same function from Burn's operations, for where no tile kernel can run.
    fn on_burn(operands: &[Tensor<2>]) -> Tensor<2>;

    /// The gradient of the `nth` operand, from that of the `output`. It is asked only for those that need one,
    /// and is cast to the operand's type.
    fn gradient(nth: usize, operands: &[Tensor<2>], output: Tensor<2>) -> Tensor<2>;
}

/// Runs a [`Custom`] kernel, split and tuned like a product. The result is `[M, N]`, of the operands' type.
///
/// # Errors
/// [`Error::Shape`] unless there is one operand for each role, [`Error::Operands`] if two disagree on an extent,
/// and otherwise as [`try_matmul`](super::try_matmul).
pub fn custom<C: Custom>(operands: &[Tensor<2>]) -> Result<Tensor<2>, Error> {
    const { assert!(!C::ROLES.is_empty() && C::ROLES.len() <= NAMES.len(), "a custom kernel has one to four operands") };
    Ok(Call::new(UsersKernel::<C>(PhantomData), operands.iter().cloned().map(Tensor::into_dispatch))?.result())
}

#[derive(Serialize)]
#[serde(bound = "")]
struct UsersKernel<C>(PhantomData<C>);

impl<C: Custom> fmt::Debug for UsersKernel<C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(C::NAME)
    }
}

impl<C: Custom> Op for UsersKernel<C> {
    fn name(&self) -> &'static str {
        C::NAME
    }

    fn check(&self, inputs: &mut Check<'_>) -> Result<Outline, Error> {
        const CAUSES: [&str; 3] =
            ["the numbers of rows differ", "the numbers of columns differ", "the numbers of terms differ"];
        let (taken, given) = (C::ROLES.len(), inputs.floats_left());
        inputs.shape(taken == given, || format!("it takes {taken} operands, and was given {given}"))?;
        let operands = NAMES[..taken].iter().map(|name| inputs.of_rank(2, name)).collect::<Result<Vec<_>, _>>()?;
        let mut found: [Option<(usize, &Named<'_>)>; 3] = [None; 3];
        for (nth, (role, operand)) in C::ROLES.iter().zip(&operands).enumerate() {
            let extents = match (role, operand.shape) {
                (Role::Rows, &[m, k]) => [Some(m), None, Some(k)],
                (Role::Columns, &[k, n]) => [None, Some(n), Some(k)],
                (Role::Terms, &[k, 1]) => [None, None, Some(k)],
                (_, shape) => {
                    return Err(
                        inputs.bad_shape(format!("operand {nth} is {shape:?}, and one for each term is [K, 1]"))
                    );
                }
            };
            for (axis, extent) in extents.into_iter().enumerate().filter_map(|(axis, it)| Some((axis, it?))) {
                let (first, source) = *found[axis].get_or_insert((extent, operand));
                inputs.require(first == extent, CAUSES[axis], source, operand)?;
            }
        }
        let [m, n, k] = found.map(|it| it.map_or(1, |(extent, _)| extent));
        Ok(Outline::of_one(Spec::new([m, n], operands[0].dtype), Space { batch: 1, m, n, k }))
    }

    fn forward(&self, tuner: &Tuner, inputs: Vec<CubeTensor>, _: bool) -> Result<Vec<CubeTensor>, Reason> {
        let operand = |(tensor, role): (&CubeTensor, &Role)| {
            let axes = strided(tensor).axes;
            let by_rows = Projection::new(Axis::default(), axes[0].clone(), axes[1].clone());
            let projection = if *role == Role::Rows { by_rows } else { by_rows.transposed() };
            Operand::new(tensor.handle.clone(), checked_element(tensor), projection)
        };
        let operands: Vec<Operand> = inputs.iter().zip(C::ROLES).map(operand).collect();
        let extent =
            |role| C::ROLES.iter().position(|it| *it == role).map_or(1, |nth| operands[nth].projection.free.extent());
        let space =
            Space { batch: 1, m: extent(Role::Rows), n: extent(Role::Columns), k: operands[0].projection.k.extent() };
        let problem = Contraction::<C> { name: C::NAME, roles: C::ROLES, operands, space, kernel: PhantomData };
        let run = |plan, result: &Rows| problem.run(tuner, plan, result);
        let buffer = compute(tuner, &problem, &inputs.iter().map(|it| &it.handle).collect::<Vec<_>>(), None, run)?;
        Ok(vec![dense_tensor(&inputs[0], [space.m, space.n], buffer, inputs[0].dtype)])
    }

    fn compose<const D: usize>(&self, inputs: Vec<DispatchTensor>) -> Vec<DispatchTensor> {
        vec![C::on_burn(&inputs.into_iter().map(Tensor::from_dispatch).collect::<Vec<_>>()).into_dispatch()]
    }

    fn backward(&self, saved: Saved<DispatchTensor>, _: OnKernels<'_>) -> Gradients<DispatchTensor> {
        let Saved { wanted, inputs, mut upstream, .. } = saved.map(Tensor::<2>::from_dispatch);
        let (operands, output): (Vec<_>, _) = (inputs.into_iter().flatten().collect(), upstream.remove(0));
        let gradient = |nth: usize| {
            let (gradient, operand) = (C::gradient(nth, &operands, output.clone()?), &operands[nth]);
            assert_eq!(gradient.dims(), operand.dims(), "{}: operand {nth}'s gradient is not shaped like it", C::NAME);
            Some(gradient.without_autodiff().cast(operand.dtype()).into_dispatch())
        };
        wanted.into_iter().enumerate().map(|(nth, wanted)| wanted.then(|| gradient(nth)).flatten()).collect()
    }

    fn travels(&self) -> bool {
        false
    }
}
