use burn::backend::DispatchTensor;
use burn::tensor::{DType, Device, Int, Tensor, TensorData};
use burn_cubecl::tensor::CubeTensor;
use serde::{Deserialize, Serialize};

use super::dispatch::{Call, Check, Gradients, Named, Op, Outline, Saved, Slot};
use super::linear::{Linear, check_layer};
use super::{Activation, BlockFormat, linear_with};
use crate::bridge::layout::dense;
use crate::bridge::quantized::Weight;
use crate::bridge::{Choice, Matmul};
use crate::tune::Tuner;
use crate::{Error, Reason};

const PLANES: [&str; 4] = ["the codes", "the high bits", "the scales", "the factors"];
/// The bias's place among the op's inputs.
const BIAS: usize = 1 + PLANES.len();

/// A frozen `[inputs, outputs]` weight in the blocks of a GGUF file, which [`block_linear`] reads with no copy in floats.
///
/// Where no tile kernel can run, it holds its values in f32 instead.
///
/// ```
/// use burn::prelude::*;
/// use burn_tile::ops::{self, Activation, BlockFormat, BlockWeight};
///
/// // One block: a scale of 2 and a minimum of -1 in f16, and 32 codes of 3.
/// let (device, block) = (Device::default(), [&[0, 0x40, 0, 0xBC][..], &[0x33; 16]].concat());
/// let weight = BlockWeight::new(BlockFormat::Q4_1, [32, 1], &block, &device)?;
/// let y = ops::block_linear(Tensor::<2>::ones([1, 32], &device), &weight, None, Activation::Identity)?;
/// assert_eq!(y.into_scalar::<f32>(), 32.0 * 5.0);
/// # Ok::<(), burn_tile::Error>(())
/// ```
#[derive(Clone)]
pub struct BlockWeight {
    format: BlockFormat,
    dims: [usize; 2],
    held: Held,
}

#[derive(Clone)]
enum Held {
    Planes(Box<[Tensor<1, Int>; 4]>),
    Values(Box<Tensor<2>>),
}

impl BlockWeight {
    /// `blocks` are a tensor's bytes as the file has them: the `inputs` of the first output, then those of the next.
    ///
    /// # Errors
    /// [`Error::Shape`] unless the inputs are whole blocks and the bytes are those of all, and [`Error::TooLarge`] if the
    /// codes pass the device's largest buffer. Cut such a weight along its outputs.
    pub fn new(format: BlockFormat, dims: [usize; 2], blocks: &[u8], device: &Device) -> Result<Self, Error> {
        let refusal = |cause| Error::Shape { operation: "BlockWeight", cause };
        let (values, found) = (values(format, dims).map_err(refusal)?, blocks.len());
        let expected = values / format.values() * format.bytes();
        if found != expected {
            return Err(refusal(format!("{dims:?} in {format} takes {expected} bytes, and there are {found}")));
        }
        let layer = [[0, 1], [1, 1]].map(|shape| Tensor::<2>::empty(shape, (device, DType::F32)).into_dispatch());
        let probe = Call::new(Linear { activation: Activation::Identity }, layer)?;
        if let Ok((tuner, _)) = probe.here() {
            let (bytes, most) = (4 * format.plane_words(values)[0], tuner.hardware.max_buffer_bytes);
            let fits = crate::tile::Refusal::unless_within("bytes of codes", bytes, most);
            fits.map_err(|refusal| Error::TooLarge { device: tuner.name.to_string(), refusal })?;
        }
        let held = if probe.is_served() {
            Held::Planes(Box::new(format.planes(blocks).map(|bytes| {
                let words = [bytes.len() / 4];
                Tensor::from_data(TensorData::from_bytes_vec(bytes, words, DType::I32), (device, DType::I32))
            })))
        } else {
            let values = TensorData::new(format.dequantize(blocks), [dims[1], dims[0]]);
            Held::Values(Box::new(Tensor::from_data(values, (device, DType::F32)).transpose()))
        };
        Ok(Self { format, dims, held })
    }

    /// That of its blocks.
    pub fn format(&self) -> BlockFormat {
        self.format
    }

    /// `[inputs, outputs]`.
    pub fn dims(&self) -> [usize; 2] {
        self.dims
    }
}

impl std::fmt::Debug for BlockWeight {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("BlockWeight").field("format", &self.format).field("dims", &self.dims).finish_non_exhaustive()
    }
}

/// [`linear_with`] on a weight in blocks. The input and the bias get gradients.
///
/// # Errors
/// As [`linear_with`], and [`Error::NotServed`] for an input in f64 on a device that holds the blocks.
pub fn block_linear<const D: usize>(
    input: Tensor<D>,
    weight: &BlockWeight,
    bias: Option<Tensor<1>>,
    activation: Activation,
) -> Result<Tensor<D>, Error> {
    let planes = match &weight.held {
        Held::Planes(planes) => planes.clone().map(Tensor::into_dispatch),
        Held::Values(values) => {
            let dtype = if input.dtype() == DType::F64 { DType::F64 } else { DType::F32 };
            return linear_with(input, values.clone().cast(dtype), bias, activation);
        }
    };
    let op = BlockLinear { layer: Linear { activation }, format: weight.format, dims: weight.dims };
    let call = Call::new(op, [input.into_dispatch()].into_iter().chain(planes).chain(bias.map(Tensor::into_dispatch)))?;
    if !call.is_served() {
        call.here()?;
    }
    Ok(call.result())
}

/// The values of a weight of these dimensions, or why none has them.
fn values(format: BlockFormat, dims @ [inputs, outputs]: [usize; 2]) -> Result<usize, String> {
    if inputs == 0 || !inputs.is_multiple_of(format.values()) {
        return Err(format!("{inputs} inputs are not whole blocks of {format}, which have {}", format.values()));
    }
    inputs.checked_mul(outputs).filter(|it| *it < usize::MAX / 8).ok_or_else(|| format!("no weight can be {dims:?}"))
}

/// Takes the input, the weight's planes and any bias.
#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "op")]
pub(super) struct BlockLinear {
    pub layer: Linear,
    pub format: BlockFormat,
    pub dims: [usize; 2],
}

impl BlockLinear {
    fn weight<'a>(&self, planes: &'a [CubeTensor]) -> Weight<'a> {
        Weight::of_blocks(self.format, self.dims, std::array::from_fn(|nth| &planes[nth].handle))
    }
}

impl Op for BlockLinear {
    fn name(&self) -> &'static str {
        "block_linear"
    }

    fn check(&self, inputs: &mut Check<'_>) -> Result<Outline, Error> {
        let (input, values) = (inputs.tensor("input")?, values(self.format, self.dims));
        let lengths = self.format.plane_words(values.map_err(|cause| inputs.bad_shape(cause))?);
        let take = |(name, words): (&'static str, usize)| {
            let plane = inputs.indices(name)?;
            inputs
                .shape(plane.shape == [words], || format!("{name} are {:?}, not [{words}]", plane.shape))
                .map(|()| plane)
        };
        let mut codes: Named<'_> = PLANES.into_iter().zip(lengths).map(take).collect::<Result<Vec<_>, _>>()?.remove(0);
        codes.shape = &self.dims;
        Ok(self.layer.outline(&input, check_layer(inputs, &input, &codes)?))
    }

    fn forward(&self, tuner: &Tuner, inputs: Vec<CubeTensor>, training: bool) -> Result<Vec<CubeTensor>, Reason> {
        let planes = Vec::from_iter(inputs[1..BIAS].iter().cloned().map(dense));
        let matmul = Matmul::block_layer(tuner, &inputs[0], self.weight(&planes), &planes[0]);
        self.layer.after(&matmul, inputs.get(BIAS), training)
    }

    fn compose<const D: usize>(&self, _: Vec<DispatchTensor>) -> Vec<DispatchTensor> {
        unreachable!("`block_linear` makes this call only where it is served")
    }

    fn saves(&self, slot: Slot, wanted: &[bool]) -> bool {
        match slot {
            Slot::Input(nth) => (1..BIAS).contains(&nth) && wanted[0],
            other => self.layer.saves(other, wanted),
        }
    }

    fn gradients(&self, tuner: &Tuner, saved: Saved<CubeTensor>) -> Result<Gradients<CubeTensor>, Reason> {
        let (for_bias, gradient) = self.layer.product_gradient(tuner, &saved, BIAS)?;
        let for_input = saved.if_wanted(0, || {
            let planes = (1..BIAS).map(|nth| saved.get(Slot::Input(nth)).cloned().map(dense));
            let planes = planes.collect::<Result<Vec<_>, _>>()?;
            Matmul::block_layer(tuner, &gradient, self.weight(&planes).transposed(), &planes[0]).compute(Choice::Tile)
        })?;
        Ok(vec![for_input, None, None, None, None, for_bias])
    }
}
