//! The projections of a tensor with two spatial dimensions.

use cubecl::server::Handle;

use crate::tile::{Axis, Border, Carrier, Element, Operand, Projection};

/// A tensor shaped `[batch, channels, height, width]`, or a weight, whose batch is its output channels.
#[derive(Clone)]
pub struct Image {
    buffer: Handle,
    element: Element,
    pub shape: [usize; 4],
    pub strides: [usize; 4],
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

    /// Extents or strides at rank 4. A tensor of rank 3 has one row, for which `row` stands.
    pub fn lifted(each: &[usize], row: usize) -> [usize; 4] {
        [each[0], each[1], if each.len() == 4 { each[2] } else { row }, each[each.len() - 1]]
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
        (2..4).all(|dim| self.shape[dim] == 1 || self.strides[1] <= self.strides[dim])
    }

    /// A window's taps and channels as one axis, in the order that this image's memory has them.
    pub fn patch(&self, channels: Carrier, [down, across]: [Carrier; 2]) -> Axis {
        Axis::new(if self.has_channels_last() { [down, across, channels] } else { [channels, down, across] })
    }

    /// Pixels along the free axis, and each one's [patch](Self::patch) along `k`.
    pub fn window(&self, frames: [Frame; 2], groups: usize) -> Projection {
        let (mut start, mut borders) = (0, Vec::new());
        let [(rows, down), (columns, across)] = [0, 1].map(|nth| {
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
        let free = Axis::new([self.dimension(0), rows, columns]);
        Projection { batch, free, k: self.patch(channels, [down, across]), start, borders }
    }

    pub fn operand(&self, projection: Projection) -> Operand {
        Operand { buffer: self.buffer.clone(), element: self.element, projection }
    }
}
