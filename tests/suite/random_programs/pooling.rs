//! Pooling in one dimension and in two.

use burn::prelude::*;
use burn::tensor::module;
use burn::tensor::ops::{AvgPoolOptions, MaxPoolOptions};
use proptest::bool::weighted;
use proptest::option;
use proptest::prelude::*;
use proptest::sample::select;

use super::machine::{Machine, Value, cropped};

/// An adaptive window may be the whole plane, and a wrong term must still show in its mean.
const LONGEST_SIDE: usize = 260;

#[derive(Clone, Copy, Debug)]
pub struct Pooling {
    pub summary: Summary,
    /// Without this window, the pooling is in one dimension.
    pub down: Option<Window>,
    pub across: Window,
    pub ceil_mode: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Summary {
    Greatest,
    GreatestWithIndices,
    Average,
    AverageWithoutPadding,
    /// A window's size is the extent of the result.
    Adaptive,
}

#[derive(Clone, Copy, Debug)]
pub struct Window {
    pub size: u8,
    pub stride: u8,
    pub is_padded: bool,
    /// Only a maximum has a dilation.
    pub is_dilated: bool,
}

pub fn poolings() -> impl Strategy<Value = Pooling> {
    use Summary::*;
    let window = || {
        (select(&[2, 3, 1][..]), 1..=3u8, weighted(0.4), weighted(0.2))
            .prop_map(|(size, stride, is_padded, is_dilated)| Window { size, stride, is_padded, is_dilated })
    };
    let summary = select(&[Greatest, GreatestWithIndices, Average, AverageWithoutPadding, Adaptive][..]);
    (summary, option::of(window()), window(), weighted(0.25)).prop_map(|(summary, down, across, ceil_mode)| Pooling {
        summary,
        down,
        across,
        ceil_mode,
    })
}

impl Machine<'_> {
    pub fn pool(&mut self, pooling: Pooling, x: Value, dim: usize) -> Value {
        let is_exact = matches!(pooling.summary, Summary::Greatest | Summary::GreatestWithIndices);
        let Value(x, bound) = if is_exact { x } else { x.small() };
        let x = cropped(x, [usize::MAX, LONGEST_SIDE, LONGEST_SIDE]);
        let [batch, rows, columns] = x.dims();
        let (pooled, indices) = match pooling.down {
            // Channels that lie last in memory take other paths through Burn.
            None if dim == 1 => in_one_dimension(pooling, x.swap_dims(1, 2)),
            None => in_one_dimension(pooling, x),
            Some(down) => {
                let (pooled, indices) = in_two_dimensions(pooling, down, x.unsqueeze_dim(dim % 2));
                let shape = [batch, pooled.dims()[2], pooled.dims()[3]];
                (pooled.reshape(shape), indices.map(|it| it.reshape(shape)))
            }
        };
        self.live.extend(indices.map(|it| Value(it.float(), rows * columns)));
        if is_exact { Value(pooled, bound) } else { self.rounded(pooled, bound) }
    }
}

type Pooled<const D: usize> = (Tensor<D>, Option<Tensor<D, Int>>);

fn in_one_dimension(pooling: Pooling, x: Tensor<3>) -> Pooled<3> {
    let (greatest, average) = pooling.options([pooling.across], [x.dims()[2]]);
    match pooling.summary {
        Summary::Greatest => (module::max_pool1d(x, greatest), None),
        Summary::GreatestWithIndices => {
            let (pooled, indices) = module::max_pool1d_with_indices(x, greatest);
            (pooled, Some(indices))
        }
        Summary::Average | Summary::AverageWithoutPadding => (module::avg_pool1d(x, average), None),
        Summary::Adaptive => (module::adaptive_avg_pool1d(x, pooling.across.size.into()), None),
    }
}

fn in_two_dimensions(pooling: Pooling, down: Window, x: Tensor<4>) -> Pooled<4> {
    let (windows, [.., rows, columns]) = ([down, pooling.across], x.dims());
    let (greatest, average) = pooling.options(windows, [rows, columns]);
    match pooling.summary {
        Summary::Greatest => (module::max_pool2d(x, greatest), None),
        Summary::GreatestWithIndices => {
            let (pooled, indices) = module::max_pool2d_with_indices(x, greatest);
            (pooled, Some(indices))
        }
        Summary::Average | Summary::AverageWithoutPadding => (module::avg_pool2d(x, average), None),
        Summary::Adaptive => (module::adaptive_avg_pool2d(x, windows.map(|it| it.size.into())), None),
    }
}

impl Pooling {
    /// Each window shrinks to fit its extent, so that none lies wholly in the padding.
    fn options<const N: usize>(
        self,
        windows: [Window; N],
        extents: [usize; N],
    ) -> (MaxPoolOptions<N>, AvgPoolOptions<N>) {
        use std::array::from_fn;
        let size: [usize; N] = from_fn(|dim| extents[dim].min(windows[dim].size.into()));
        let stride = windows.map(|it| it.stride.into());
        let padding = from_fn(|dim| usize::from(windows[dim].is_padded && size[dim] > 1));
        let dilation = from_fn(|dim| 1 + usize::from(windows[dim].is_dilated && 2 * size[dim] - 1 <= extents[dim]));
        let greatest = MaxPoolOptions::new(size).with_stride(stride).with_padding(padding).with_dilation(dilation);
        let average = AvgPoolOptions::new(size).with_stride(stride).with_padding(padding);
        let average = average.with_count_include_pad(self.summary == Summary::Average);
        (greatest.with_ceil_mode(self.ceil_mode), average.with_ceil_mode(self.ceil_mode))
    }
}
