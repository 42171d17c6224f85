//! A user's kernel on Burn's tensors.

use std::marker::PhantomData;

use burn_cubecl::tensor::CubeTensor;

use super::{compute, dense_tensor, element, strided};
use crate::kernels::custom::Contraction;
use crate::tile::{Axis, Kernel, Operand, Projection, Role, Space};
use crate::tune::{Declined, Tunable, Tuner};

/// The caller has checked that the tensors have one type, and fit their roles in `space`.
pub fn run<U: Kernel>(
    name: &'static str,
    roles: &'static [Role],
    space: Space,
    tensors: &[CubeTensor],
) -> Result<CubeTensor, Declined> {
    let (first, tuner) = (&tensors[0], &Tuner::of(&tensors[0].client));
    let element = element(first.dtype, first.dtype).expect("callers check the type");
    let operand = |(tensor, role): (&CubeTensor, &Role)| {
        let axes = strided(tensor).axes;
        let by_rows = Projection::new(Axis::default(), axes[0].clone(), axes[1].clone());
        let projection = if *role == Role::Rows { by_rows } else { by_rows.transposed() };
        Operand { buffer: tensor.handle.clone(), element, projection }
    };
    let operands = tensors.iter().zip(roles).map(operand).collect();
    let problem = Contraction::<U> { name, roles, operands, space, kernel: PhantomData };
    let buffer = compute(tuner, &problem, &tensors.iter().collect::<Vec<_>>(), None, |plan, result| {
        problem.run(&tuner.client, &tuner.hardware, plan, result)
    })?;
    Ok(dense_tensor(first, [space.m, space.n], buffer, first.dtype))
}
