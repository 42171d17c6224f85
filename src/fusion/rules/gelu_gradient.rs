//! Burn's gradient of `gelu`. It is that of the tanh form, which is off by up to 1e-3, and it cubes the input in its own
//! type. The kernel gives the exact one.

use std::sync::LazyLock;

use crate::bridge::linear::{activation_gradient, gelu_gradient_on_burn};
use crate::fusion::matching::Match;
use crate::fusion::pattern::{Pattern, variables};
use crate::fusion::schedule::{Kernel, kernel};
use crate::kernels::activation::Activation;
use crate::kernels::formula::{Binary, Unary};

static GRADIENT: LazyLock<Pattern> = LazyLock::new(|| {
    let [x, upstream] = variables();
    let cube = x.with(Binary::Pow, 3.0);
    let tanh = (cube * 0.035_677_4 + x * 0.797_885).apply(Unary::Tanh);
    (tanh * 0.5 + ((cube * 0.053_516_1 + x * 0.398_942) * (tanh * tanh * -1.0 + 1.0) + 0.5)) * upstream
});

pub fn rule(m: &mut Match<'_>) -> Option<Kernel> {
    let (found, result) = GRADIENT.claim(m)?;
    let (operands, is_served) = ([found.tensor(0)?, found.tensor(1)?], m.anchor.is_served);
    kernel(move |run| {
        let [x, upstream] = [run.strided(operands[0])?, run.strided(operands[1])?];
        (found.holds(run) && x.meta.shape() == upstream.meta.shape() && x.dtype == upstream.dtype).then_some(())?;
        let on_tiles = is_served.then(|| activation_gradient(run.setting.tuner, [&x, &upstream], Activation::Gelu));
        run.give([(result, on_tiles.and_then(Result::ok).unwrap_or_else(|| gelu_gradient_on_burn(&x, &upstream)))])
    })
}
