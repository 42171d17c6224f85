use burn::backend::Dispatch;
use burn::tensor::Tensor;

use super::check::{Check, Named, named};
use super::custom_backend::{CustomOps, MAX_OPERANDS, Registered};
use super::operands::Operands;
use crate::Error;
use crate::bridge;
use crate::tile::{Kernel, Role, Space};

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
    const NAMES: [&str; MAX_OPERANDS] = ["operand 0", "operand 1", "operand 2", "operand 3"];
    const { assert!(!C::ROLES.is_empty() && C::ROLES.len() <= MAX_OPERANDS, "a custom kernel has one to four operands") };
    if operands.len() != C::ROLES.len() {
        let cause = format!("it takes {} operands, and was given {}", C::ROLES.len(), operands.len());
        return Err(Error::Shape { operation: C::NAME, cause });
    }
    let described: Vec<Named> = NAMES.into_iter().zip(operands).map(|(name, it)| named(name, it)).collect();
    let (check, space) = (Check(C::NAME), space(Check(C::NAME), C::ROLES, &described)?);
    if !check.serves_here(&described, space)? {
        return Ok(C::on_burn(operands));
    }
    let registered = Registered {
        name: C::NAME,
        space,
        forward: |space, tensors| bridge::custom::run::<C>(C::NAME, C::ROLES, space, tensors),
        gradient: C::gradient,
    };
    let floats = operands.iter().cloned().map(Tensor::into_dispatch).collect();
    Ok(Tensor::from_dispatch(Dispatch::tile_custom(registered, Operands { floats, labels: None })))
}

fn space(check: Check, roles: &[Role], operands: &[Named]) -> Result<Space, Error> {
    const CAUSES: [&str; 3] =
        ["the numbers of rows differ", "the numbers of columns differ", "the numbers of terms differ"];
    let mut found: [Option<(usize, &Named)>; 3] = [None; 3];
    for (nth, (role, operand)) in roles.iter().zip(operands).enumerate() {
        check.alike(&operands[0], operand)?;
        let extents = match (role, &operand.shape[..]) {
            (Role::Rows, &[m, k]) => [Some(m), None, Some(k)],
            (Role::Columns, &[k, n]) => [None, Some(n), Some(k)],
            (Role::Terms, &[k, 1]) => [None, None, Some(k)],
            (_, shape) => {
                let cause = format!("operand {nth} is {shape:?}, and one for each term is [K, 1]");
                return Err(Error::Shape { operation: check.0, cause });
            }
        };
        for (axis, extent) in extents.into_iter().enumerate().filter_map(|(axis, it)| Some((axis, it?))) {
            let (first, source) = *found[axis].get_or_insert((extent, operand));
            check.require(first == extent, CAUSES[axis], source, operand)?;
        }
    }
    let [m, n, k] = found.map(|it| it.map_or(1, |(extent, _)| extent));
    Ok(Space { batch: 1, m, n, k })
}
