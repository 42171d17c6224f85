//! Programs whose calls each meet a shape for the first time.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

use anyhow::Result;
use burn::nn::transformer::{TransformerEncoderConfig, TransformerEncoderInput};
use burn::prelude::*;
use cubecl::logging::{LaunchObservation, LaunchObserver};
use serde::{Deserialize, Serialize};

use super::llama::{Llama, numbers};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, clap::ValueEnum)]
pub enum Program {
    /// The first token of a small Llama
    Llama,
    /// A small encoder at fourteen lengths
    Encoder,
    /// The same after `warm_up`, which is not timed
    WarmedEncoder,
    /// Products of 27 alignments
    Ragged,
}

#[derive(Serialize, Deserialize)]
pub struct Calls {
    pub seconds: Vec<f64>,
    pub first_launches: usize,
    /// Later calls that took a quarter of a second longer than they did when repeated.
    pub stalls: usize,
}

const LENGTHS: [usize; 14] = [12, 7, 13, 18, 22, 29, 31, 36, 45, 53, 64, 77, 90, 128];

impl Program {
    pub fn run(self, device: &Device) -> Result<Calls> {
        device.seed(1);
        match self {
            Self::Llama => {
                let model = Llama::new(device);
                time(1, device, |_| model.next_token(&[1, 17, 230, 4, 95, 61, 8]).into_data())
            }
            Self::Encoder | Self::WarmedEncoder => {
                let (width, host) = (384, Device::flex());
                let config = TransformerEncoderConfig::new(width, 4 * width, 12, 2);
                let encoder = config.init(device).load_record(config.init(&host).into_record());
                let encode = |length| {
                    encoder.forward(TransformerEncoderInput::new(numbers([1, length, width], device))).into_data()
                };
                if self == Self::WarmedEncoder {
                    burn_tile::warm_up(device, 1..=128, encode)?;
                }
                time(LENGTHS.len(), device, |nth| encode(LENGTHS[nth]))
            }
            Self::Ragged => time(27, device, |nth| {
                let [m, n, k] = [1, 3, 9].map(|place| 256 - nth / place % 3);
                numbers([m, k], device).matmul(numbers([k, n], device)).into_data()
            }),
        }
    }
}

fn time(count: usize, device: &Device, call: impl Fn(usize) -> TensorData) -> Result<Calls> {
    let timed = |nth| {
        let start = Instant::now();
        // Burn fetches a result's bytes when they are first read.
        std::hint::black_box(call(nth).as_bytes().first());
        start.elapsed().as_secs_f64()
    };
    device.sync()?;
    let launches = Arc::new(Launches::default());
    let observation = LaunchObservation::new(launches.clone());
    let mut seconds = vec![timed(0)];
    drop(observation);
    seconds.extend((1..count).map(timed));
    let stalls = (1..count).filter(|nth| seconds[*nth] > timed(*nth) + 0.25).count();
    Ok(Calls { seconds, first_launches: launches.0.load(Ordering::Relaxed), stalls })
}

#[derive(Default)]
struct Launches(AtomicUsize);

impl LaunchObserver for Launches {
    fn launched(&self, _: &'static str) {
        self.0.fetch_add(1, Ordering::Relaxed);
    }
}
