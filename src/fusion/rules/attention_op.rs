//! Burn's own `attention`, on tile kernels or on Burn's, whichever is faster.

use burn_cubecl::kernel::untile;
use burn_cubecl::tensor::CubeTensor;
use burn_ir::{ModuleOperationIr, OperationIr, TensorIr};

use super::heads::{take_views, unrepeated};
use crate::bridge::attention::call::AttentionCall;
use crate::bridge::attention::extents;
use crate::bridge::cells::Cells;
use crate::fusion::context::conclude;
use crate::fusion::matching::Match;
use crate::fusion::schedule::{Kernel, Running, kernel};

pub fn rule(m: &mut Match<'_>) -> Option<Kernel> {
    let OperationIr::Module(ModuleOperationIr::Attention(attention)) = &m.anchor.ir else { return None };
    let (operation, it) = (m.anchor.ir.clone(), attention.clone());
    let (values, others) =
        ([it.query.id, it.key.id, it.value.id], Vec::from_iter(it.mask.iter().chain(&it.attn_bias).map(|it| it.id)));
    values[1..]
        .iter()
        .filter(|value| **value != values[0] && !others.contains(value))
        .for_each(|it| take_views(m, *it));
    let views = m.graph.those(m.own, |it| it.is_view());
    kernel(move |run| {
        let whole = |run: &Running<'_>, it: &TensorIr| run.tensor(it.id).filter(|it| it.qparams.is_none()).map(untile);
        let shapes = values.map(|it| run.shape(it).try_into().expect("Burn's attention is of rank 4"));
        let has_views = !views.is_empty() && extents(shapes).is_ok() && !run.meets_an_empty_tensor();
        let cells = |nth: usize| (values[nth], Cells::of(&shapes[nth], &[&[0], &[1], &[2], &[3]]));
        let operands: [CubeTensor; 3] = match has_views.then(|| unrepeated(run, &[0, 1, 2].map(cells))).flatten() {
            Some(operands) => operands,
            None => {
                run.apart(views);
                [whole(run, &it.query)?, whole(run, &it.key)?, whole(run, &it.value)?]
            }
        };
        let [mask, bias] =
            [&it.mask, &it.attn_bias].map(|it| it.as_ref().map_or(Some(None), |it| whole(run, it).map(Some)));
        let call = AttentionCall { operands, mask: mask?, bias: bias?, options: it.options.clone().into() };
        conclude(run.context, &operation, call.compute(run.setting.tuner).map(|it| vec![it]))
    })
}
