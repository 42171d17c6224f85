//! Labelled square pictures, from a folder or drawn.

mod classes;
mod decoding;
mod drawn;
mod files;
mod folder;

use burn::prelude::*;
pub use drawn::draw;
pub use folder::read;
use image::Rgb32FImage;

/// One picture in this many of each class is held out.
const HELD_OUT: usize = 5;

pub struct Picture {
    pub pixels: Rgb32FImage,
    pub label: usize,
}

pub struct Pictures {
    pub classes: Vec<String>,
    pub all: Vec<Picture>,
}

impl Pictures {
    /// Those to train on, and those held out. A class of two pictures or more is in both.
    pub fn split(&self, random: &mut fastrand::Rng) -> [Vec<&Picture>; 2] {
        let mut shuffled: Vec<&Picture> = self.all.iter().collect();
        random.shuffle(&mut shuffled);
        let (mut seen, mut sides) = (vec![0; self.classes.len()], [Vec::new(), Vec::new()]);
        for picture in shuffled {
            sides[usize::from(seen[picture.label] % HELD_OUT == 1)].push(picture);
            seen[picture.label] += 1;
        }
        sides
    }
}

/// The pictures as `[batch, 3, side, side]` from -1 to 1, and their labels.
pub fn batch(pictures: &[&Picture], device: &Device) -> (Tensor<4>, Tensor<1, Int>) {
    let side = pictures[0].pixels.width() as usize;
    let values: Vec<f32> = pictures.iter().flat_map(|it| it.pixels.iter()).map(|value| 2.0 * value - 1.0).collect();
    let labels: Vec<i32> = pictures.iter().map(|it| it.label as i32).collect();
    let images = Tensor::<4>::from_data(TensorData::new(values, [pictures.len(), side, side, 3]), device);
    (images.permute([0, 3, 1, 2]), Tensor::from_data(labels.as_slice(), device))
}
