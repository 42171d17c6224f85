//! Additions at indices, such as an embedding's gradient.

use burn::backend::tensor::IndexingUpdateOp::Add;
use burn_ir::BaseOperationIr::{Scatter, SelectAssign};
use burn_ir::{OperationIr, ScatterOpIr, SelectAssignOpIr, TensorStatus};

use crate::bridge::element;
use crate::bridge::scatter::scatter_add;
use crate::fusion::context::is_alone;
use crate::fusion::matching::Match;
use crate::fusion::schedule::{Kernel, kernel};

pub fn rule(m: &mut Match<'_>) -> Option<Kernel> {
    let OperationIr::BaseFloat(
        SelectAssign(SelectAssignOpIr { tensor, dim, indices, value, update: Add, out })
        | Scatter(ScatterOpIr { tensor, dim, indices, value, update: Add, out }),
    ) = &m.anchor.ir
    else {
        return None;
    };
    element(tensor.dtype, value.dtype).ok()?;
    let (target, dim, [indices, values, result]) = (tensor.clone(), *dim, [indices, value, out].map(|it| it.id));
    kernel(move |run| {
        let is_spent =
            target.status == TensorStatus::ReadWrite && target.id != values && is_alone(run.context, &target);
        let [target, indices, values] = [target.id, indices, values].map(|it| run.strided(it));
        run.give([(result, scatter_add(run.setting.tuner, (target?, is_spent), dim, [&indices?, &values?]).ok()?)])
    })
}
