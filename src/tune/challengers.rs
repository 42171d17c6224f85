//! Which plans a search tries, in order.

use super::rank::Candidate;
use crate::tile::{Instruction, Load, Merge, Plan};

/// Kernels unlike each other come first, and then the winner's other merges. A pick that is far off loses to one of
/// those. The rest are the winner's neighbours, which gain little each.
const DISTINCT: usize = 5;
const MERGES: usize = 3;
pub const COARSE: usize = DISTINCT + MERGES;
const NEIGHBOURS: usize = 8;
/// A witness may be estimated this much slower than the best plan of its kind.
const WITNESS_SLOWDOWN: u32 = 3;

/// `tried` holds every plan that has had its turn, from the first champion on. A kernel comes with its best merge.
pub fn next(ranked: &[Candidate], champion: &Plan, tried: &[Plan]) -> Option<Plan> {
    let first =
        |wanted: &dyn Fn(&Plan) -> bool| ranked.iter().map(|it| it.plan).find(|it| !tried.contains(it) && wanted(it));
    let distinct = || first(&|plan| tried.iter().all(|other| differences(plan, other) > 1));
    let merge = || first(&|plan| differences(plan, champion) == 0);
    let neighbour =
        || first(&|plan| differences(plan, champion) == 1 && tried.iter().all(|other| differences(plan, other) > 0));
    match tried.len() - 1 {
        // The champion may have been chosen for being compiled already.
        0 => first(&|plan| differences(plan, champion) > 0),
        1..DISTINCT => distinct().or_else(neighbour).or_else(merge),
        DISTINCT..COARSE => merge().or_else(neighbour),
        turn if turn < COARSE + NEIGHBOURS => neighbour(),
        _ => None,
    }
}

/// The simplest kernel that is none of `others`, to vouch for the first of them: plain multiply-adds on the fewest
/// registers, and no atomics.
pub fn witness(ranked: &[Candidate], others: &[Plan]) -> Option<Plan> {
    let is_plain = |Candidate { plan, .. }: &&Candidate| {
        (plan.instruction, plan.load) == (Instruction::Fma, Load::Direct)
            && matches!(plan.merge, Merge::Whole | Merge::Workspace(_))
            && others.iter().all(|other| differences(plan, other) > 0)
    };
    let slowest = ranked.iter().find(is_plain)?.estimate * WITNESS_SLOWDOWN;
    let affordable = ranked.iter().take_while(|it| it.estimate <= slowest).filter(is_plain);
    affordable.map(|it| it.plan).min_by_key(|Plan { partitioning: p, merge, .. }| {
        (p.m.registers * p.n.registers * p.k.registers, p.width, *merge != Merge::Whole)
    })
}

/// In how many respects two kernels differ.
fn differences(a: &Plan, b: &Plan) -> usize {
    let (p, q) = (&a.partitioning, &b.partitioning);
    let each =
        [p.m != q.m, p.n != q.n, p.k != q.k, p.width != q.width, a.instruction != b.instruction, a.load != b.load];
    each.into_iter().filter(|differs| *differs).count()
}
