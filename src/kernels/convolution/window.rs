//! The projections of a tensor with spatial dimensions.

use std::array::from_fn;

use cubecl::server::Handle;

use super::SIDES;
use crate::tile::{Axis, Border, Carrier, Element, Operand, Projection};

pub type Dimensions = [usize; 2 + SIDES];

/// A tensor shaped `[batch, channels, depth, height, width]`, or a weight, whose batch is its output channels.
#[derive(Clone)]
pub struct Image {
    buffer: Handle,
    element: Element,
    pub shape: Dimensions,
    pub strides: Dimensions,
}

/// The elements that a window meets along one dimension: `first + pixel * stride + tap * dilation`.
#[derive(Clone, Copy)]
pub struct Frame {
    pub first: isize,
    pub pixels: usize,
    pub stride: usize,
    pub taps: usize,
    pub dilation: usize,
}

impl Image {
    pub fn new(buffer: Handle, element: Element, shape: &[usize], strides: &[usize]) -> Self {
        Self { buffer, element, shape: Self::lifted(shape, 1), strides: Self::lifted(strides, 0) }
    }

    /// Extents or strides with all sides, of which `missing` stands for those that a lower rank lacks.
    pub fn lifted(each: &[usize], missing: usize) -> Dimensions {
        let lacked = 2 + SIDES - each.len();
        from_fn(|dim| {
            if dim < 2 {
                each[dim]
            } else if dim < 2 + lacked {
                missing
            } else {
                each[dim - lacked]
            }
        })
    }

    pub fn sides(&self) -> [Carrier; SIDES] {
        from_fn(|nth| self.dimension(2 + nth))
    }

    pub fn dimension(&self, dim: usize) -> Carrier {
        (self.shape[dim], self.strides[dim]).into()
    }

    /// A dimension as its groups, and the members of one.
    pub fn grouped(&self, dim: usize, groups: usize) -> (Axis, Carrier) {
        let members = self.shape[dim] / groups;
        (Axis::new([(groups, members * self.strides[dim])]), (members, self.strides[dim]).into())
    }

    pub fn has_channels_last(&self) -> bool {
        (2..2 + SIDES).all(|dim| self.shape[dim] == 1 || self.strides[1] <= self.strides[dim])
    }

    /// A window's taps and channels as one axis, in the order that this image's memory has them.
    pub fn patch(&self, channels: Carrier, taps: [Carrier; SIDES]) -> Axis {
        let mut carriers = taps.to_vec();
        carriers.insert(if self.has_channels_last() { SIDES } else { 0 }, channels);
        Axis::new(carriers)
    }

    /// Pixels along the free axis, and each one's [patch](Self::patch) along `k`.
    pub fn window(&self, frames: [Frame; SIDES], groups: usize) -> Projection {
        let (mut start, mut borders) = (0, Vec::new());
        let carriers: [_; SIDES] = from_fn(|nth| {
            let Frame { first, pixels, stride, taps, dilation } = frames[nth];
            let Carrier { extent, stride: pitch, .. } = self.dimension(2 + nth);
            let last =
                first.saturating_add_unsigned(pixels.saturating_sub(1) * stride + taps.saturating_sub(1) * dilation);
            start += first * pitch as isize;
            let border = (first < 0 || last >= extent as isize).then(|| {
                let (before, skipped) = (first.min(0).unsigned_abs(), first.max(0).unsigned_abs());
                borders.push(Border { before, extent: extent.saturating_sub(skipped) });
                borders.len() - 1
            });
            let carrier =
                |count, step: usize| Carrier { slide: border.map(|it| (it, step)), ..(count, step * pitch).into() };
            (carrier(pixels, stride), carrier(taps, dilation))
        });
        let (batch, channels) = self.grouped(1, groups);
        let free = Axis::new([self.dimension(0)].into_iter().chain(carriers.map(|it| it.0)));
        Projection { batch, free, k: self.patch(channels, carriers.map(|it| it.1)), start, borders }
    }

    pub fn operand(&self, projection: Projection) -> Operand {
        Operand::new(self.buffer.clone(), self.element, projection)
    }
}
