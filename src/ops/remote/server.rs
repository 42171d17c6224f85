use burn::backend::ops::FloatTensorOps;
use burn::backend::{FloatDType, Scalar};
use burn_cubecl::Cube;
use burn_router::CustomOpRegistry;

use super::wire::{GREETING, REQUEST, Request, VERSION};
use crate::ops::backend::TileOps;
use crate::ops::call_backend::FusedOps;
use crate::ops::operands::Operands;
use crate::{Config, Mode};

/// The server's side of the custom ops, for `RemoteServer::with_custom_ops`. Register any of your own in it.
///
/// As with Burn's own operations, the server trusts the shapes that a client sends.
pub fn handlers() -> CustomOpRegistry<Cube> {
    let mut registry = CustomOpRegistry::<Cube>::new();
    registry.register(GREETING, |handles, operation, device| {
        let version = if Config::active().is_ok_and(|config| config.mode != Mode::Off) { VERSION } else { 0 };
        let answer = Cube::float_full([1].into(), Scalar::Float(version.into()), device, FloatDType::F32);
        handles.register_float_tensor::<Cube>(&operation.outputs[0].id, answer);
    });
    registry.register(REQUEST, |handles, operation, _| {
        let (floats, labels): (Vec<_>, Vec<_>) = operation.inputs.iter().partition(|it| it.dtype.is_float());
        let mut floats: Vec<_> = floats.into_iter().map(|it| handles.get_float_tensor::<Cube>(it)).collect();
        let labels = labels.first().map(|it| handles.get_int_tensor::<Cube>(it));
        let mut next = || floats.remove(0);
        let results = match Request::from_scalars(&operation.scalars).expect("a client checks the version") {
            Request::Matmul => vec![Cube::tile_matmul(next(), next(), None)],
            Request::Accumulate => vec![Cube::tile_matmul_accumulate(next(), next(), next())],
            Request::Call(call) => Cube::tile_call(call, Operands { floats, labels }),
        };
        for (output, result) in operation.outputs.iter().zip(results) {
            handles.register_float_tensor::<Cube>(&output.id, result);
        }
    });
    registry
}
