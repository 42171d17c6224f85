use serde::{Deserialize, Serialize};

/// How a window moves along one dimension of an image.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Motion {
    pub stride: usize,
    pub padding: (usize, usize),
    pub dilation: usize,
}

const PLAIN: Motion = Motion { stride: 1, padding: (0, 0), dilation: 1 };

/// Images have this many dimensions besides their batch and channels. Those of fewer are 1 along the first ones.
pub const SIDES: usize = 3;

/// A convolution's options.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Geometry {
    pub motions: [Motion; SIDES],
    pub groups: usize,
}

impl Geometry {
    pub fn new<const N: usize>(
        stride: [usize; N],
        padding: [(usize, usize); N],
        dilation: [usize; N],
        groups: usize,
    ) -> Self {
        let mut motions = [PLAIN; SIDES];
        for dim in 0..N {
            motions[SIDES - N + dim] = Motion { stride: stride[dim], padding: padding[dim], dilation: dilation[dim] };
        }
        Self { motions, groups }
    }

    /// Whether it could be that of images of this rank.
    pub fn suits(&self, rank: usize) -> bool {
        (3..=2 + SIDES).contains(&rank) && self.motions[..2 + SIDES - rank].iter().all(|it| *it == PLAIN)
    }

    /// The shape of the output, or what is wrong, with its numbers. The shapes have one rank, which it suits.
    pub fn output(&self, input: &[usize], weight: &[usize]) -> Result<Vec<usize>, String> {
        let groups = self.groups;
        if groups == 0 || weight[1].checked_mul(groups) != Some(input[1]) || !weight[0].is_multiple_of(groups) {
            return Err(format!("a weight of {weight:?} in {groups} groups does not fit an input of {input:?}"));
        }
        let mut shape = vec![input[0], weight[0]];
        for (dim, &Motion { stride, padding: (before, after), dilation }) in
            (2..).zip(&self.motions[2 + SIDES - input.len()..])
        {
            let (extent, taps) = (input[dim], weight[dim]);
            if taps == 0 || stride == 0 || dilation == 0 {
                return Err(format!(
                    "along dimension {dim}, the kernel is {taps}, the stride {stride} and the dilation {dilation}, and none may be 0"
                ));
            }
            let window = (taps - 1).saturating_mul(dilation).saturating_add(1);
            let padded = extent.saturating_add(before).saturating_add(after);
            if window > padded {
                return Err(format!(
                    "along dimension {dim}, the window spans {window} (kernel {taps}, dilation {dilation}), \
                     and the padded input only {padded} ({before} + {extent} + {after})"
                ));
            }
            shape.push((padded - window) / stride + 1);
        }
        Ok(shape)
    }

    /// The same for the transposed convolution, whose sides are `longer` than its windows reach.
    pub fn transposed_output(
        &self,
        input: &[usize],
        weight: &[usize],
        longer: [usize; SIDES],
    ) -> Result<Vec<usize>, String> {
        let (groups, lacked) = (self.groups, 2 + SIDES - input.len());
        if groups == 0 || weight[0] != input[1] || !weight[0].is_multiple_of(groups) {
            return Err(format!("a weight of {weight:?} in {groups} groups does not fit an input of {input:?}"));
        }
        let side = |dim: usize| {
            let Motion { stride, padding: (before, after), dilation } = self.motions[lacked + dim - 2];
            let reach = input[dim]
                .checked_sub(1)?
                .checked_mul(stride)?
                .checked_add(weight[dim].checked_sub(1)?.checked_mul(dilation)?)?;
            reach
                .checked_add(1 + longer[lacked + dim - 2])?
                .checked_sub(before + after)
                .filter(|_| stride * dilation > 0)
        };
        let sides = (2..input.len()).map(|dim| {
            side(dim)
                .ok_or_else(|| format!("along dimension {dim}, {input:?} and a weight of {weight:?} leave no output"))
        });
        [Ok(input[0]), Ok(weight[1] * groups)].into_iter().chain(sides).collect()
    }

    /// The longest run of positions that a kernel has to count.
    pub fn padded_extent(&self, input: &[usize]) -> usize {
        let padded = |(motion, extent): (&Motion, &usize)| {
            extent
                .saturating_add(motion.padding.0)
                .saturating_add(motion.padding.1)
                .max(motion.stride)
                .max(motion.dilation)
        };
        self.motions.iter().rev().zip(input[2..].iter().rev()).map(padded).fold(0, usize::max)
    }
}
