//! Which plans a search tries, in order.

use super::pick::share_kernels;
use super::rank::Candidate;
use crate::tile::{Instruction, Load, Merge, Plan};

/// The other split counts that each champion meets first, since they need no compile.
const SPLITS: usize = 3;
/// Kernels unlike each other and the champion's other merges come next. A pick that is far off loses to one of those.
const COARSE: usize = 8;
/// The champion's neighbours gain little each.
const NEIGHBOURS: usize = 8;
/// A witness may be estimated this much slower than the best plan of its kind.
const WITNESS_SLOWDOWN: u32 = 3;

/// `tried` holds every plan that has had its turn, from the first champion on. A kernel comes with its best merge.
pub fn next(ranked: &[Candidate], champion: &Plan, tried: &[Plan]) -> Option<Plan> {
    let first =
        |wanted: &dyn Fn(&Plan) -> bool| ranked.iter().map(|it| it.plan).find(|it| !tried.contains(it) && wanted(it));
    let splits = tried.iter().filter(|it| share_kernels(it, champion)).count();
    if let Some(split) = first(&|plan| splits <= SPLITS && share_kernels(plan, champion)) {
        return Some(split);
    }
    let is_new = |plan: &Plan, among: &[Plan]| among.iter().all(|other| !share_kernels(plan, other));
    let distinct = || first(&|plan| tried.iter().all(|other| differences(plan, other) > 1));
    let merge = || first(&|plan| differences(plan, champion) == 0 && is_new(plan, tried));
    let neighbour =
        || first(&|plan| differences(plan, champion) == 1 && tried.iter().all(|other| differences(plan, other) > 0));
    match (1..tried.len()).filter(|nth| is_new(&tried[*nth], &tried[..*nth])).count() {
        // The champion may have been chosen for being compiled already.
        0 => first(&|plan| differences(plan, champion) > 0).or_else(merge),
        2 | 6 | 7 => merge().or_else(distinct).or_else(neighbour),
        turn if turn < COARSE => distinct().or_else(neighbour).or_else(merge),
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
