//! The types that a generated `forward` takes and gives.

use burn::prelude::*;
use burn::tensor::kind::Basic;
use burn::tensor::{bf16, f16};

pub trait Value: Clone {
    fn from_data(data: &TensorData, device: &Device) -> Self;
    fn into_data(self) -> TensorData;
}

impl<const D: usize, K: Basic> Value for Tensor<D, K> {
    fn from_data(data: &TensorData, device: &Device) -> Self {
        // The generated code counts on the file's types, but each device has its own way to store a Boolean.
        match data.dtype().is_bool() {
            true => Tensor::from_data(data.clone(), device),
            false => Tensor::from_data(data.clone(), (device, data.dtype())),
        }
    }

    fn into_data(self) -> TensorData {
        Tensor::into_data(self)
    }
}

/// `burn-onnx` keeps a shape on the host.
impl<const N: usize> Value for [i64; N] {
    fn from_data(data: &TensorData, _: &Device) -> Self {
        Vec::from_iter(data.iter()).try_into().expect("the input has the length that the file declares")
    }

    fn into_data(self) -> TensorData {
        self.into()
    }
}

macro_rules! scalars {
    ($($scalar:ty),*) => {$(
        impl Value for $scalar {
            fn from_data(data: &TensorData, _: &Device) -> Self {
                data.iter().next().expect("a scalar has one value")
            }

            fn into_data(self) -> TensorData {
                TensorData::new(vec![self], [0usize; 0])
            }
        }
    )*};
}

scalars!(f16, bf16, f32, f64, i8, i16, i32, i64, u8, u16, u32, u64, bool);
