//! Tensors on the host, and their products in f64.

use burn::prelude::*;
use burn::tensor::DType;

#[derive(Clone, Debug)]
pub struct Host<const D: usize> {
    pub shape: [usize; D],
    pub values: Vec<f64>,
}

impl<const D: usize> Host<D> {
    pub fn from_fn(shape: [usize; D], value: impl FnMut(usize) -> f64) -> Self {
        Self { shape, values: (0..shape.iter().product()).map(value).collect() }
    }

    /// Small integers, whose sums are exact in any order and in any type that a device multiplies.
    pub fn integers(shape: [usize; D], seed: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        Self::from_fn(shape, |_| f64::from(random.i32(-3..=3)))
    }

    /// Zero-mean values that `dtype` holds exactly, with every bit of it in use.
    pub fn noise(shape: [usize; D], dtype: DType, seed: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        Self::from_fn(shape, |_| 2.0 * random.f64() - 1.0).rounded(dtype)
    }

    pub fn read(tensor: Tensor<D>) -> Self {
        Self { shape: tensor.dims(), values: tensor.into_data().iter().collect() }
    }

    pub fn rounded(&self, dtype: DType) -> Self {
        Self { shape: self.shape, values: self.data().convert_dtype(dtype).iter().collect() }
    }

    pub fn map(&self, mut each: impl FnMut(usize, f64) -> f64) -> Self {
        Self::from_fn(self.shape, |index| each(index, self.values[index]))
    }

    pub fn flat(self) -> Host<1> {
        Host { shape: [self.values.len()], values: self.values }
    }

    fn data(&self) -> TensorData {
        TensorData::new(self.values.clone(), self.shape)
    }

    pub fn upload(&self) -> Tensor<D> {
        self.upload_as(DType::F32, &Device::default())
    }

    pub fn upload_as(&self, dtype: DType, device: &Device) -> Tensor<D> {
        Tensor::from_data(self.data().convert_dtype(dtype), (device, dtype))
    }

    /// The same values, stored with the last two dimensions swapped if `transposed`.
    pub fn upload_laid_out(&self, transposed: bool, dtype: DType) -> Tensor<D> {
        match transposed {
            true => self.transposed().upload_as(dtype, &Device::default()).transpose(),
            false => self.upload_as(dtype, &Device::default()),
        }
    }

    pub fn transposed(&self) -> Self {
        let (rows, columns) = (self.shape[D - 2], self.shape[D - 1]);
        let mut shape = self.shape;
        shape.swap(D - 2, D - 1);
        Self::from_fn(shape, |index| {
            let within = index % (rows * columns);
            self.values[index - within + within % rows * columns + within / rows]
        })
    }

    pub fn matmul(&self, rhs: &Self) -> Self {
        let (m, k, n) = (self.shape[D - 2], self.shape[D - 1], rhs.shape[D - 1]);
        let mut shape: [usize; D] =
            std::array::from_fn(|dim| if self.shape[dim] == 1 { rhs.shape[dim] } else { self.shape[dim] });
        (shape[D - 2], shape[D - 1]) = (m, n);
        let matrix_of = |operand: &Self, mut batch: usize| {
            let (mut index, mut weight) = (0, 1);
            for dim in (0..D - 2).rev() {
                index += batch % shape[dim] % operand.shape[dim] * weight;
                (batch, weight) = (batch / shape[dim], weight * operand.shape[dim]);
            }
            index
        };
        Self::from_fn(shape, |cell| {
            let (batch, row, column) = (cell / (m * n), cell / n % m, cell % n);
            let (left, right) = ((matrix_of(self, batch) * m + row) * k, matrix_of(rhs, batch) * k * n + column);
            (0..k).map(|term| self.values[left + term] * rhs.values[right + term * n]).sum()
        })
    }

    /// The worst cell's distance. Equal infinities and NaN against NaN are no distance.
    pub fn distance(&self, other: &Self) -> f64 {
        assert_eq!(self.shape, other.shape);
        let each = |(a, b): (&f64, &f64)| match a == b || (a.is_nan() && b.is_nan()) {
            true => 0.0,
            false => Some((a - b).abs()).filter(|it| !it.is_nan()).unwrap_or(f64::INFINITY),
        };
        self.values.iter().zip(&other.values).map(each).fold(0.0, f64::max)
    }

    #[track_caller]
    pub fn assert_is(&self, actual: Tensor<D>) {
        self.assert_near(actual, 0.0);
    }

    #[track_caller]
    pub fn assert_near(&self, actual: Tensor<D>, tolerance: f64) {
        let distance = self.distance(&Self::read(actual));
        assert!(
            distance <= tolerance,
            "the worst cell is off by {distance}, past {tolerance}\n{}",
            burn_tile::report()
        );
    }
}
