//! A dropout mask as a function of a seed, so that a backward pass makes it again.

use cubecl::prelude::*;
use cubecl::server::Handle;

use crate::tile::{Arena, WordInput};

#[derive(Clone, Debug)]
pub struct Dropout {
    /// That a value is dropped, which is below 1.
    pub probability: f32,
    /// One i32.
    pub seed: Handle,
}

impl Dropout {
    pub fn argument(&self, arena: &Arena) -> DropoutMaskLaunch {
        let threshold = (f64::from(self.probability) * 2f64.powi(32)) as u32;
        DropoutMaskLaunch::new(arena.words(&self.seed), threshold, 1.0 / (1.0 - self.probability))
    }
}

#[derive(CubeType, CubeLaunch)]
pub struct DropoutMask {
    seed: WordInput,
    /// A value is kept if its hash reaches this.
    threshold: u32,
    gain: f32,
}

#[cube]
impl DropoutMask {
    /// What all values of a row have in common.
    pub fn salt(&self, row: usize) -> u32 {
        scramble(scramble(row as u32) ^ self.seed.at(0usize))
    }

    /// What a value is multiplied by.
    pub fn factor(&self, salt: u32, column: usize) -> f32 {
        select(scramble(salt + column as u32 * 0x9E37_79B9u32) >= self.threshold, self.gain, 0.0f32)
    }
}

/// Each bit of the result depends on every bit of `word`.
#[cube]
fn scramble(word: u32) -> u32 {
    let once = (word ^ (word >> 16)) * 0x85EB_CA6Bu32;
    let twice = (once ^ (once >> 13)) * 0xC2B2_AE35u32;
    twice ^ (twice >> 16)
}
