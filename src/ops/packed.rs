use burn::backend::DispatchTensor;
use burn::tensor::{DType, Device, Tensor};
use burn_cubecl::tensor::CubeTensor;
use serde::{Deserialize, Serialize};

use super::dispatch::{Call, Check, Gradients, Named, Op, Outline, Saved, Slot, Spec, or_panic, run_unchecked};
use super::linear::{Linear, check_layer};
use crate::bridge::packing;
use crate::kernels::activation::Activation;
use crate::tile::Space;
use crate::tune::Tuner;
use crate::{Error, Reason};

/// Bytes across a panel: one plane's load on a GPU, and two cache lines on a CPU.
const PANEL_BYTES: usize = 128;

/// A frozen `[inputs, outputs]` weight in stored tiles, which [`packed_linear`] reads in place.
///
/// Most of Burn's operations panic on such a tensor, so this type gives it out only unpacked. It holds a
/// quantized weight as it came, and so any where no tile kernel can run.
///
/// ```
/// use burn::prelude::*;
/// use burn_tile::ops::{self, Activation};
///
/// let device = Device::default();
/// let weight = ops::pack(Tensor::ones([300, 50], &device));
/// let y = ops::packed_linear(Tensor::<2>::ones([1, 300], &device), &weight, None, Activation::Identity)?;
/// assert_eq!(y.sum().into_scalar::<f32>(), 15_000.0);
/// assert_eq!(weight.unpack().dims(), [300, 50]);
/// # Ok::<(), burn_tile::Error>(())
/// ```
#[derive(Clone)]
pub struct PackedWeight {
    stored: Tensor<2>,
    dims: [usize; 2],
    tile: Option<[usize; 2]>,
}

impl PackedWeight {
    /// `[inputs, outputs]`, without the padding.
    pub fn dims(&self) -> [usize; 2] {
        self.dims
    }

    /// The shape of a stored tile, or `None` if the weight is held as it came.
    pub fn tile(&self) -> Option<[usize; 2]> {
        self.tile
    }

    /// The type of its elements.
    pub fn dtype(&self) -> DType {
        self.stored.dtype()
    }

    /// The device that holds it.
    pub fn device(&self) -> Device {
        self.stored.device()
    }

    /// The weight that was packed, bit for bit.
    pub fn unpack(&self) -> Tensor<2> {
        match self.tile {
            Some(_) => Tensor::from_dispatch(Unpack { dims: self.dims }.run(self.stored.clone().into_dispatch())),
            None => self.stored.clone(),
        }
    }
}

impl std::fmt::Debug for PackedWeight {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("PackedWeight").field("dims", &self.dims).field("tile", &self.tile).finish_non_exhaustive()
    }
}

/// Packs `weight` in panels: tiles of all its rows and 128 bytes of its columns, so that each cube of a
/// product reads one stretch of memory. It leaves the autodiff graph.
///
/// # Panics
/// Where [`pack_with`] gives an error.
#[track_caller]
pub fn pack(weight: Tensor<2>) -> PackedWeight {
    let [rows, columns] = weight.dims();
    let panel = (PANEL_BYTES / weight.dtype().size().max(1)).min(columns.next_power_of_two());
    or_panic(pack_with(weight, [rows.max(1), panel]))
}

/// [`pack`] with tiles of any shape. The weight is padded with zeros to whole tiles.
///
/// # Errors
/// [`Error::Option`] for an empty tile, [`Error::TooLarge`] if the padded weight passes the device's largest
/// buffer, and otherwise as [`try_matmul`](super::try_matmul).
pub fn pack_with(weight: Tensor<2>, tile: [usize; 2]) -> Result<PackedWeight, Error> {
    let (dims, call) = (weight.dims(), Call::new(Pack { tile }, [weight.clone().without_autodiff().into_dispatch()])?);
    Ok(match dims.contains(&0) {
        true => PackedWeight { stored: weight.without_autodiff(), dims, tile: None },
        false => PackedWeight { tile: call.is_served().then_some(tile), stored: call.result(), dims },
    })
}

/// [`linear_with`](super::linear_with) on a packed weight. The input and the bias get gradients.
///
/// # Errors
/// As [`linear_with`](super::linear_with).
pub fn packed_linear<const D: usize>(
    input: Tensor<D>,
    weight: &PackedWeight,
    bias: Option<Tensor<1>>,
    activation: Activation,
) -> Result<Tensor<D>, Error> {
    let op = PackedLinear { layer: Linear { activation }, dims: weight.dims, is_tiled: weight.tile.is_some() };
    let inputs = [input.into_dispatch(), weight.stored.clone().into_dispatch()];
    Ok(Call::new(op, inputs.into_iter().chain(bias.map(Tensor::into_dispatch)))?.result())
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "op")]
pub(super) struct Pack {
    tile: [usize; 2],
}

impl Op for Pack {
    fn name(&self) -> &'static str {
        "pack"
    }

    fn check(&self, inputs: &mut Check<'_>) -> Result<Outline, Error> {
        let weight = inputs.of_rank(2, "weight")?;
        inputs.option(!self.tile.contains(&0), || format!("a tile of {:?} is empty", self.tile))?;
        let [m, n] = packing::padded([weight.shape[0], weight.shape[1]], self.tile);
        Ok(Outline::of_one(Spec::new([m, n], weight.dtype), Space { batch: 1, m, n, k: 0 }))
    }

    fn forward(&self, _: &Tuner, mut inputs: Vec<CubeTensor>, _: bool) -> Result<Vec<CubeTensor>, Reason> {
        Ok(vec![packing::pack(inputs.remove(0), self.tile)])
    }

    fn compose<const D: usize>(&self, inputs: Vec<DispatchTensor>) -> Vec<DispatchTensor> {
        inputs
    }
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "op")]
pub(super) struct Unpack {
    dims: [usize; 2],
}

impl Unpack {
    fn run(self, stored: DispatchTensor) -> DispatchTensor {
        run_unchecked(self, vec![stored])
    }
}

impl Op for Unpack {
    fn name(&self) -> &'static str {
        "unpack"
    }

    fn check(&self, inputs: &mut Check<'_>) -> Result<Outline, Error> {
        let (weight, [m, n]) = (take_packed(inputs, &self.dims)?, self.dims);
        Ok(Outline::of_one(weight.spec(), Space { batch: 1, m, n, k: 0 }))
    }

    fn forward(&self, _: &Tuner, mut inputs: Vec<CubeTensor>, _: bool) -> Result<Vec<CubeTensor>, Reason> {
        let packed =
            inputs.pop().filter(|it| it.meta.is_tiled()).ok_or(Reason::Invalid("the weight is not packed".into()))?;
        Ok(vec![packing::unpack(packed, self.dims)])
    }

    fn compose<const D: usize>(&self, inputs: Vec<DispatchTensor>) -> Vec<DispatchTensor> {
        inputs
    }

    fn reads_tiles(&self, _: usize) -> bool {
        true
    }
}

/// Takes the input, the stored weight and any bias.
#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "op")]
pub(super) struct PackedLinear {
    layer: Linear,
    dims: [usize; 2],
    is_tiled: bool,
}

impl Op for PackedLinear {
    fn name(&self) -> &'static str {
        "packed_linear"
    }

    fn check(&self, inputs: &mut Check<'_>) -> Result<Outline, Error> {
        let (input, weight) = (inputs.tensor("input")?, take_packed(inputs, &self.dims)?);
        Ok(self.layer.outline(&input, check_layer(inputs, &input, &weight)?))
    }

    fn forward(&self, tuner: &Tuner, inputs: Vec<CubeTensor>, training: bool) -> Result<Vec<CubeTensor>, Reason> {
        self.layer.run(tuner, &inputs, self.dims[1], training)
    }

    fn compose<const D: usize>(&self, mut inputs: Vec<DispatchTensor>) -> Vec<DispatchTensor> {
        if self.is_tiled {
            inputs[1] = Unpack { dims: self.dims }.run(inputs[1].clone());
        }
        self.layer.compose::<D>(inputs)
    }

    fn saves(&self, slot: Slot, wanted: &[bool]) -> bool {
        self.layer.saves(slot, wanted)
    }

    fn gradients(&self, tuner: &Tuner, saved: Saved<CubeTensor>) -> Result<Gradients<CubeTensor>, Reason> {
        match saved.wanted[1] {
            true => Err(Reason::Invalid("a packed weight is frozen".into())),
            false => self.layer.gradients(tuner, saved),
        }
    }

    fn reads_codes(&self, input: usize) -> bool {
        input == 1
    }

    fn reads_tiles(&self, input: usize) -> bool {
        input == 1
    }
}

/// Takes a stored weight, and describes it without its padding.
fn take_packed<'i: 'd, 'd>(inputs: &mut Check<'i>, dims: &'d [usize; 2]) -> Result<Named<'d>, Error> {
    let mut weight: Named<'d> = inputs.parameter(2, "the packed weight")?;
    let holds = weight.shape.iter().zip(dims).all(|(stored, extent)| stored >= extent);
    inputs.shape(holds, || format!("the packed weight is {:?}, which cannot hold {dims:?}", weight.shape))?;
    weight.shape = dims;
    Ok(weight)
}
