//! Burn's recurrent layers over a sequence, in inference.

use burn::nn::LstmConfig;
use burn::nn::gru::GruConfig;
use burn::prelude::*;
use serde::{Deserialize, Serialize};

use super::call::{Call, noise};

pub const STEPS: usize = 32;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Cell {
    Lstm,
    Gru,
}

impl Cell {
    pub fn prepare(self, [batch, width]: [usize; 2], device: &Device) -> Call {
        let (x, host) = (noise([batch, STEPS, width], 1, device), Device::flex());
        host.seed(0);
        match self {
            Self::Lstm => {
                let config = LstmConfig::new(width, width, true);
                let model = config.init(device).load_record(config.init(&host).into_record());
                Box::new(move || vec![model.forward(x.clone(), None).0.into()])
            }
            Self::Gru => {
                let config = GruConfig::new(width, width, true);
                let model = config.init(device).load_record(config.init(&host).into_record());
                Box::new(move || vec![model.forward(x.clone(), None).into()])
            }
        }
    }
}
