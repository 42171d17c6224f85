//! How the backward pass of Burn's batch norm begins in f16. The kernel reads the f32 [variance](variances) instead.

use std::sync::LazyLock;

use burn::backend::DType;

use crate::bridge::norm::inverse_deviation;
use crate::fusion::graph::Operand;
use crate::fusion::matching::Match;
use crate::fusion::pattern::{Pattern, variables};
use crate::fusion::schedule::{Kernel, kernel};
use crate::fusion::variances;
use crate::kernels::formula::Unary::{Recip, Sqrt};

static INVERSE_DEVIATION: LazyLock<Pattern> = LazyLock::new(|| {
    let [variance, epsilon] = variables();
    (variance + epsilon).apply(Sqrt).apply(Recip)
});

pub fn rule(m: &mut Match<'_>) -> Option<Kernel> {
    let (found, result) = INVERSE_DEVIATION.claim(m)?;
    let (variance, Operand::Scalar(epsilon)) = (found.tensor(0)?, found.operand(1)?) else { return None };
    let is_narrow_vector = m.graph.dtype(variance) == DType::F16 && m.graph.shape(variance).len() == 1;
    (is_narrow_vector && m.maker(variance).is_none_or(|it| it.is_view())).then_some(())?;
    kernel(move |run| {
        let (wide, epsilon) = (variances::in_f32(&run.strided(variance)?)?, run.scalar(epsilon)? as f32);
        run.give([(result, inverse_deviation(run.setting.tuner, &wide, epsilon, DType::F16).ok()?)])
    })
}
