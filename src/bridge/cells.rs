//! Where a kernel's coordinates lie in a tensor. This is how views between a rule's steps stop mattering.

use burn_std::tensor::contiguous_strides;

use crate::tile::{Axis, Carrier};

/// For each of a kernel's axes, how a step along it moves through a tensor.
///
/// Unless it says otherwise, it counts the tensor's cells in row-major order, so a reshape leaves it as it is.
#[derive(Clone, PartialEq)]
pub struct Cells {
    pub axes: Vec<Axis>,
    pub start: usize,
}

/// The row-major strides of a tensor that is broadcast to `rank` dimensions.
pub fn broadcast(shape: &[usize], rank: usize) -> Vec<usize> {
    let own =
        shape.iter().zip(contiguous_strides(shape).to_vec()).map(|(extent, it)| if *extent == 1 { 0 } else { it });
    std::iter::repeat_n(0, rank - shape.len()).chain(own).collect()
}

impl Cells {
    /// Each axis is made of these dimensions of a tensor.
    pub fn of(shape: &[usize], axes: &[&[usize]]) -> Self {
        let strides = contiguous_strides(shape);
        Self {
            axes: axes.iter().map(|it| Axis::new(it.iter().map(|dim| (shape[*dim], strides[*dim])))).collect(),
            start: 0,
        }
    }

    pub fn moved_by(self, cells: usize) -> Self {
        Self { start: self.start + cells, ..self }
    }

    pub fn count(&self) -> usize {
        self.axes.iter().map(Axis::extent).product()
    }

    /// The same cells, counted by their coordinate along one dimension.
    pub fn along(&self, shape: &[usize], dim: usize) -> Option<Self> {
        self.under(shape, &Vec::from_iter((0..shape.len()).map(|it| usize::from(it == dim))))
    }

    /// The same cells of a tensor that is not empty, counted by other strides. There are none if a step along some axis
    /// would cross the end of a dimension only now and then.
    pub fn under(&self, shape: &[usize], strides: &[usize]) -> Option<Self> {
        let places: Vec<Carrier> =
            Axis::new(shape.iter().copied().zip(strides.iter().copied())).carriers().rev().collect();
        // How far each dimension is walked, which has to stay within it.
        let (mut reach, mut rest) = (Vec::new(), self.start);
        for place in &places {
            reach.push(rest % place.extent);
            rest /= place.extent;
        }
        let start = places.iter().zip(&reach).map(|(place, digit)| digit * place.stride).sum();
        let mut axes = Vec::with_capacity(self.axes.len());
        for axis in &self.axes {
            let mut digits = Vec::new();
            for Carrier { mut extent, stride: mut step, .. } in axis.carriers().rev() {
                for (place, reach) in places.iter().zip(&mut reach) {
                    if step.is_multiple_of(place.extent) || extent == 1 {
                        step /= place.extent;
                        continue;
                    }
                    let taken = extent.min(place.extent.div_ceil(step));
                    (taken == extent || (taken * step == place.extent && extent.is_multiple_of(taken))).then_some(())?;
                    *reach += (taken - 1) * step;
                    digits.push((taken, step * place.stride));
                    (extent, step) = (extent / taken, 1);
                }
                (extent == 1 || step == 0).then(|| digits.push((extent, 0)))?;
            }
            axes.push(Axis::new(digits.into_iter().rev()));
        }
        places.iter().zip(reach).all(|(place, reach)| reach < place.extent).then_some(Self { axes, start })
    }
}

/// The axis as two, of which the inner has this many coordinates.
pub fn split(axis: &Axis, inner: usize) -> Option<[Axis; 2]> {
    let (shape, strides): (Vec<usize>, Vec<usize>) = axis.carriers().map(|it| (it.extent, it.stride)).unzip();
    Cells::of(&[axis.extent() / inner, inner], &[&[0], &[1]]).under(&shape, &strides)?.axes.try_into().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn offsets(cells: &Cells) -> Vec<usize> {
        let digits = cells.axes.iter().flat_map(Axis::carriers);
        digits.fold(vec![cells.start], |all, it| {
            all.iter().flat_map(|at| (0..it.extent).map(move |nth| at + nth * it.stride)).collect()
        })
    }

    #[test]
    fn cells_under_other_strides_are_those_that_counting_each_gives() {
        let (mut random, mut composed) = (fastrand::Rng::with_seed(1), 0);
        for _ in 0..20_000 {
            let shape = [0; 3].map(|_| random.usize(1..5));
            let strides = [0; 3].map(|_| random.usize(..30));
            let axes = (0..2).map(|_| Axis::new([(random.usize(1..5), random.usize(..9))])).collect();
            let cells = Cells { axes, start: random.usize(..4) };
            if offsets(&cells).iter().any(|it| *it >= shape.iter().product()) {
                continue;
            }
            let Some(moved) = cells.under(&shape, &strides) else { continue };
            let offset = |at: usize| {
                at / shape[2] / shape[1] * strides[0]
                    + at / shape[2] % shape[1] * strides[1]
                    + at % shape[2] * strides[2]
            };
            assert_eq!(
                offsets(&moved),
                Vec::from_iter(offsets(&cells).into_iter().map(offset)),
                "{shape:?} {strides:?}"
            );
            composed += 1;
        }
        assert!(composed > 2000, "{composed}");
    }
}
