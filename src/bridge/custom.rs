//! A user's kernel on Burn's tensors.

use std::marker::PhantomData;

use burn_cubecl::tensor::CubeTensor;

use super::{checked_element, compute, dense_tensor, strided};
use crate::kernels::custom::Contraction;
use crate::tile::{Axis, Kernel, Operand, Projection, Role, Space};
use crate::tune::{Declined, Tunable, Tuner};

/// The caller has checked that the tensors have one type, and fit their roles.
pub fn run<U: Kernel>(
    tuner: &Tuner,
    name: &'static str,
    roles: &'static [Role],
    tensors: &[CubeTensor],
) -> Result<CubeTensor, Declined> {
    let (first, element) = (&tensors[0], checked_element(&tensors[0]));
    let operand = |(tensor, role): (&CubeTensor, &Role)| {
        let axes = strided(tensor).axes;
        let by_rows = Projection::new(Axis::default(), axes[0].clone(), axes[1].clone());
        let projection = if *role == Role::Rows { by_rows } else { by_rows.transposed() };
        Operand { buffer: tensor.handle.clone(), element, projection }
    };
    let operands: Vec<Operand> = tensors.iter().zip(roles).map(operand).collect();
    let [m, n] = [Role::Rows, Role::Columns]
        .map(|role| roles.iter().position(|it| *it == role).map_or(1, |nth| operands[nth].projection.free.extent()));
    let space = Space { batch: 1, m, n, k: operands[0].projection.k.extent() };
    let problem = Contraction::<U> { name, roles, operands, space, kernel: PhantomData };
    let buffer = compute(tuner, &problem, &tensors.iter().collect::<Vec<_>>(), None, |plan, result| {
        problem.run(&tuner.client, &tuner.hardware, plan, result)
    })?;
    Ok(dense_tensor(first, [space.m, space.n], buffer, first.dtype))
}
