use burn::tensor::{DType, Device, Tensor};

use super::Activation;
use super::call::Call;
use super::call_backend::call;
use super::check::{Check, named, or_panic};
use super::linear::{check_layer, on_burn, on_tiles};
use crate::Error;
use crate::bridge::packing::padded;
use crate::tile::Space;

/// Bytes across a panel: one plane's load on a GPU, and two cache lines on a CPU.
const PANEL_BYTES: usize = 128;

/// A frozen `[inputs, outputs]` weight in stored tiles, which [`packed_linear`] reads in place.
///
/// Most of Burn's operations panic on such a tensor, so this type gives it out only unpacked. Where no
/// tile kernel can run, it holds the weight as it came.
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
            Some(_) => call(Call::Unpack(self.dims), vec![self.stored.clone().into_dispatch()], None).remove(0),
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
    let (check, dims, weight) = (Check("pack"), weight.dims(), weight.without_autodiff());
    if tile.contains(&0) {
        return Err(Error::Option { operation: check.0, cause: format!("a tile of {tile:?} is empty") });
    }
    let [m, n] = padded(dims, tile);
    if dims.contains(&0) || !check.serves([&named("weight", &weight)], Space { batch: 1, m, n, k: 0 })? {
        return Ok(PackedWeight { stored: weight, dims, tile: None });
    }
    Ok(PackedWeight {
        stored: call(Call::Pack(tile), vec![weight.into_dispatch()], None).remove(0),
        dims,
        tile: Some(tile),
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
    let (check, mut described) = (Check("packed_linear"), named("the packed weight", &weight.stored));
    described.shape = weight.dims.to_vec();
    let (operands, space) = check_layer(check, named("input", &input), described, bias.as_ref())?;
    Ok(match check.serves(&operands, space)? {
        true => on_tiles(input, (weight.stored.clone(), weight.tile.map(|_| weight.dims)), bias, activation, space),
        false => on_burn(input, weight.unpack(), bias, activation),
    })
}
