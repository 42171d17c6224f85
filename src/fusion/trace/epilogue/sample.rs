//! A traced epilogue with no queue behind it, for a device that Burn does not know.

use burn_cubecl::tensor::CubeTensor;
use burn_ir::{
    BinaryOpIr, FloatOperationIr, HandleContainer, NumericOperationIr, OperationIr, TensorId, TensorIr, TensorStatus,
    UnaryOpIr,
};

use super::{ONE, Tracer};
use crate::bridge::{Choice, Matmul};
use crate::fusion::context::Context;
use crate::tile::Producer;

/// Runs `exp(product + bias)` as the drop-in would. The exponential takes CUDA's math library.
pub fn with_bias_and_exp(matmul: &Matmul<'_>, choice: Choice, bias: &CubeTensor) {
    let (dtype, space) = (bias.dtype, matmul.product.space);
    let tensor = |id, rows: usize, status| TensorIr { id: TensorId::new(id), shape: [rows, 2].into(), status, dtype };
    let [product, shifted, result] = [0, 1, 2].map(|id| tensor(id, 1, TensorStatus::NotInit));
    let row = tensor(3, ONE, TensorStatus::ReadOnly);
    let consumed = |it: &TensorIr| TensorIr { status: TensorStatus::ReadWrite, ..it.clone() };
    let add = NumericOperationIr::Add(BinaryOpIr { lhs: consumed(&product), rhs: row.clone(), out: shifted.clone() });
    let exp = FloatOperationIr::Exp(UnaryOpIr { input: consumed(&shifted), out: result.clone() });
    let mut tracer = Tracer::empty(16, product.clone());
    assert!(tracer.take(&OperationIr::NumericFloat(dtype, add)) && tracer.take(&OperationIr::Float(dtype, exp)));
    let epilogue = tracer.finish().unwrap();

    let extents = [1, space.m, space.n];
    let sized = |it: TensorIr| (it.id, TensorIr { shape: [extents[it.shape[0]], space.n].into(), ..it });
    let mut handles = HandleContainer::new();
    handles.register_handle(row.id, bias.clone().into());
    let mut context = Context {
        tensors: [product, shifted, result, row].map(sized).into_iter().collect(),
        handles,
        scalars: Default::default(),
        shapes_relative2global: extents.into_iter().enumerate().collect(),
        ranges: Vec::new(),
    };
    let ran = matmul.run(choice, |launch, _| {
        launch.store(epilogue.sink([space.n, launch.width()], (&bias.client, &bias.device), &mut context)?.unwrap())
    });
    ran.unwrap();
}
