//! Keeps each tensor of the state in the memory that the graphs were recorded with, which is its home.
//!
//! A tensor that the closure writes in place stays at home by itself, and no handle to it may be held, since Burn writes in
//! place only what nobody shares. For any other, the home is held here, and the new value is copied back after each run.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};

use burn::backend::TensorMetadata;
use burn_cubecl::tensor::CubeTensor;
use burn_fusion::stream::StreamId;

use super::memory::{Place, allocation, copy, overwrite};
use crate::lock::locked;

/// The held home of each tensor of the state, if it has one. All graphs of a closure share them.
#[derive(Clone, Default)]
pub struct Homes(Arc<Mutex<Vec<Option<CubeTensor>>>>);

impl Homes {
    /// Takes the `count` tensors of the state, and then a run's results. It gives them back with the state at home, and
    /// with no result in the state's memory. A home that someone else can read is left to them, and a new one is made.
    pub fn settle(&self, mut tensors: Vec<CubeTensor>, count: usize) -> Vec<CubeTensor> {
        let (mut homes, results) = (locked(&self.0), tensors.split_off(count));
        homes.resize(count, None);
        for (home, tensor) in homes.iter_mut().zip(&tensors) {
            home.take_if(|it| it.shape() != tensor.shape() || it.dtype != tensor.dtype);
        }
        let at_home = homes.iter().zip(&tensors).map(|(home, tensor)| home.as_ref().unwrap_or(tensor));
        let written: HashSet<usize> = at_home.map(|it| allocation(&it.handle)).collect();
        let apart = |it: CubeTensor| if written.contains(&allocation(&it.handle)) { copy(it) } else { it };

        // Every value leaves the homes before any home is written, as when two tensors trade places.
        let results: Vec<CubeTensor> = results.into_iter().map(apart).collect();
        let away = |(home, tensor): (&Option<CubeTensor>, CubeTensor)| match home {
            Some(home) if Place::of(home) == Place::of(&tensor) => None,
            Some(_) => Some(apart(tensor)),
            None => Some(tensor),
        };
        let away: Vec<Option<CubeTensor>> = homes.iter().zip(tensors).map(away).collect();

        let bring_home = |(home, away): (&mut Option<CubeTensor>, Option<CubeTensor>)| match (home, away) {
            (Some(home), away) => {
                match away {
                    Some(tensor) if home.can_mut() => overwrite(home, tensor),
                    Some(tensor) => *home = copy(tensor),
                    None if home.can_mut() => {}
                    None => *home = copy(home.clone()),
                }
                home.clone()
            }
            (None, tensor) => writable(tensor.expect("only a held home stands for its tensor")),
        };
        homes.iter_mut().zip(away).map(bring_home).chain(results).collect()
    }

    /// Holds the memory of each tensor of the settled `state` that is no longer where it was `before`.
    pub fn hold_moved(&self, state: &[CubeTensor], before: &[Place]) {
        for ((home, tensor), place) in locked(&self.0).iter_mut().zip(state).zip(before) {
            if Place::of(tensor) != *place {
                *home = Some(tensor.clone());
            }
        }
    }
}

/// Each replay that wrote another stream's memory would have to wait for the device.
fn writable(tensor: CubeTensor) -> CubeTensor {
    let is_own = tensor.can_mut() && tensor.handle.stream == StreamId::current();
    if is_own && !tensor.meta.is_tiled() && tensor.is_nonoverlapping() { tensor } else { copy(tensor) }
}
