use burn::nn::RotaryEncodingConfig;
use burn::prelude::*;

use crate::Error;
use crate::ops::{self, Pairing, or_panic};

/// Burn's `RotaryEncoding`, on [`ops::rotary`]. Like Burn's, it has no parameters.
#[derive(Module, Debug)]
pub struct RotaryEncoding {
    /// Each is `[positions, features / 2]`.
    cos: Tensor<2>,
    sin: Tensor<2>,
    #[module(skip)]
    pairing: Pairing,
}

impl RotaryEncoding {
    /// With the angles of `config.init(device)`. For scaled frequencies, convert Burn's module with `into`.
    pub fn new(config: &RotaryEncodingConfig, device: &Device) -> Self {
        config.init(device).into()
    }

    /// Pairs other features than Burn's module does.
    #[must_use]
    pub fn with_pairing(self, pairing: Pairing) -> Self {
        Self { pairing, ..self }
    }

    /// [`apply`](Self::apply) from position 0.
    #[track_caller]
    pub fn forward<const D: usize>(&self, input: Tensor<D>) -> Tensor<D> {
        self.apply(input, 0)
    }

    /// Turns `[.., positions, features]`, whose first position is `start`.
    ///
    /// # Panics
    /// If the positions pass the config's, and where [`ops::rotary`] gives an error.
    #[track_caller]
    pub fn apply<const D: usize>(&self, input: Tensor<D>, start: usize) -> Tensor<D> {
        let (count, known) = (input.dims()[D - 2], self.cos.dims()[0]);
        if start.saturating_add(count) > known {
            let cause = format!("{count} positions from {start} on pass the {known} that it has");
            return or_panic(Err(Error::Shape { operation: "RotaryEncoding", cause }));
        }
        let [cos, sin] = [&self.cos, &self.sin]
            .map(|it| it.clone().slice_dim(0, start..start + count).cast(input.dtype()).unsqueeze());
        or_panic(ops::rotary(input, cos, sin, self.pairing))
    }
}

impl From<burn::nn::RotaryEncoding> for RotaryEncoding {
    fn from(stock: burn::nn::RotaryEncoding) -> Self {
        let [cos, sin] = [0, 1].map(|nth| stock.freq_complex.clone().slice(s![.., ..;2, nth]).squeeze_dim(2));
        Self { cos, sin, pairing: Pairing::Neighbours }
    }
}
