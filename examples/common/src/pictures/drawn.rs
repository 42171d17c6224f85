use std::f32::consts::TAU;

use image::{Rgb, Rgb32FImage};

use super::{Picture, Pictures};

/// Whether a shape covers a point, in units of its radius.
type Covers = fn(f32, f32) -> bool;

const SHAPES: [(&str, Covers); 4] = [
    ("cross", |x, y| x.abs().min(y.abs()) < 0.25 && x.abs().max(y.abs()) < 1.0),
    ("disc", |x, y| x.hypot(y) < 0.9),
    ("ring", |x, y| (0.6..1.0).contains(&x.hypot(y))),
    ("triangle", |x, y| y > -0.5 && 3f32.sqrt() * x.abs() < 1.0 - y),
];

/// Light shapes of any place, size, angle and colour, on dark noise.
pub fn draw(count: usize, side: u32, random: &mut fastrand::Rng) -> Pictures {
    let mut picture = |label: usize| {
        let radius = 0.25 + 0.15 * random.f32();
        let [centre_x, centre_y] = [(); 2].map(|()| radius + (1.0 - 2.0 * radius) * random.f32());
        let (sin, cos) = (TAU * random.f32()).sin_cos();
        let [ink, paper] = [0.5, 0.0].map(|darkest| [(); 3].map(|()| darkest + 0.3 * random.f32()));
        let pixels = Rgb32FImage::from_fn(side, side, |column, row| {
            let [x, y] = [(column, centre_x), (row, centre_y)]
                .map(|(pixel, centre)| ((pixel as f32 + 0.5) / side as f32 - centre) / radius);
            let colour = if SHAPES[label].1(cos * x - sin * y, sin * x + cos * y) { ink } else { paper };
            Rgb(colour.map(|channel| channel + 0.2 * random.f32()))
        });
        Picture { pixels, label }
    };
    let all = (0..count).map(|nth| picture(nth % SHAPES.len())).collect();
    Pictures { classes: SHAPES.map(|(name, _)| name.into()).into(), all }
}
