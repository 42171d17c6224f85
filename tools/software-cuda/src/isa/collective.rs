//! Instructions through which the lanes of a warp exchange values. None of them orders accesses to memory.

use super::decoder::{operation, unknown};
use super::{Decoded, Decoder, Operation};
use crate::finding::Kind;
use crate::machine::{Fault, LANES, Lanes, Mask, Reduction, Register, Stop, Warp, lanes_of, mask_of, per_lane};
use crate::ptx::Type;

/// Waits for the lanes that a `membermask` names, and gives each lane's fellows.
pub fn gather_members(warp: &Warp, active: Mask, members: Register) -> Result<Lanes<Mask>, Stop> {
    let members = warp.registers.row(members);
    if let Some(lane) = lanes_of(active & mask_of(|lane| members[lane] >> lane & 1 == 0)).next() {
        let detail = format!("the thread is not in its own mask, {:#010x}", members[lane]);
        return Err(Fault::new(Kind::PartialWarp, detail).in_lane(lane).into());
    }
    let named = per_lane(|lane| if active >> lane & 1 == 0 { 0 } else { members[lane] });
    warp.gather(active, named.iter().fold(0, |all, mask| all | mask))?;
    Ok(per_lane(|lane| members[lane] & active))
}

#[derive(Clone, Copy)]
enum Shuffle {
    Up,
    Down,
    Butterfly,
    Index,
}

impl Shuffle {
    /// The lane to read from, if it lies within the bounds that `control` packs.
    #[inline]
    fn source(self, lane: i32, operand: u32, control: u32) -> Option<usize> {
        let (operand, clamp, segment) = (operand as i32 & 31, control as i32 & 31, control as i32 >> 8 & 31);
        let (first, bound) = (lane & segment, lane & segment | clamp & !segment);
        let source = match self {
            Self::Up => return (lane - operand >= bound).then_some((lane - operand) as usize),
            Self::Down => lane + operand,
            Self::Butterfly => lane ^ operand,
            Self::Index => first | operand & !segment,
        };
        (source <= bound).then_some(source as usize)
    }
}

/// What a lane reads from one that takes no part is undefined, and is 0 here.
pub fn shuffle(d: &mut Decoder<'_>) -> Decoded<Operation> {
    let modes = [("up", Shuffle::Up), ("down", Shuffle::Down), ("bfly", Shuffle::Butterfly), ("idx", Shuffle::Index)];
    let (true, Some(mode)) = (d.has("sync"), d.choice(&modes)) else { return unknown() };
    let (target, in_bounds) = (d.as_target(d.first_result()?)?, d.second_result()?);
    let [value, operand, control, members] = [1, 2, 3, 4].map(|index| d.source(index, Type::U32));
    let (sources, members) = ([value?, operand?, control?], members?);
    d.cost = 6;
    operation(move |warp, _, active| {
        gather_members(warp, active, members)?;
        let [values, operands, controls] = sources.map(|source| warp.registers.row(source));
        let from = per_lane(|lane| mode.source(lane as i32, operands[lane], controls[lane]));
        let results = per_lane(|lane| match from[lane].unwrap_or(lane) {
            source if active >> source & 1 == 1 => values[source],
            _ => 0,
        });
        warp.registers.write(target, active, results);
        warp.registers.set(in_bounds, active, mask_of(|lane| from[lane].is_some()));
        Ok(())
    })
}

/// Whether a vote passes, from its ayes and its noes.
type Rule = fn(Mask, Mask) -> bool;

pub fn vote(d: &mut Decoder<'_>) -> Decoded<Operation> {
    d.allow(&["sync"]);
    let (ballot, members) = (d.predicate(1)?, d.source(2, Type::U32)?);
    if d.has("ballot") {
        let target = d.target(0)?;
        return operation(move |warp, _, active| {
            let (voters, ayes) = (gather_members(warp, active, members)?, warp.registers.test(ballot));
            warp.registers.write(target, active, per_lane(|lane| voters[lane] & ayes));
            Ok(())
        });
    }
    let rules: [(_, Rule); 3] =
        [("all", |_, noes| noes == 0), ("any", |ayes, _| ayes != 0), ("uni", |ayes, noes| ayes == 0 || noes == 0)];
    let (Some(passes), target) = (d.choice(&rules), d.predicate(0)?) else { return unknown() };
    operation(move |warp, _, active| {
        let (voters, ayes) = (gather_members(warp, active, members)?, warp.registers.test(ballot));
        warp.registers.set(target, active, mask_of(|lane| passes(voters[lane] & ayes, voters[lane] & !ayes)));
        Ok(())
    })
}

pub fn reduce(d: &mut Decoder<'_>) -> Decoded<Operation> {
    d.needs(80)?;
    let (true, Some(reduction), ty) = (d.has("sync"), d.choice(&Reduction::NAMED), d.ty(0)?) else { return unknown() };
    let (target, source, members) = (d.target(0)?, d.source(1, ty)?, d.source(2, Type::U32)?);
    operation(move |warp, _, active| {
        let (groups, values) = (gather_members(warp, active, members)?, warp.registers.read::<u64>(source));
        let mut left = active;
        while let Some(group) = lanes_of(left).next().map(|lane| groups[lane]) {
            let total = lanes_of(group).map(|lane| values[lane]).reduce(|a, b| reduction.combine(ty, a, b));
            warp.registers.write(target, group, [total.unwrap_or(0); LANES]);
            left &= !group;
        }
        Ok(())
    })
}

pub fn elect(d: &mut Decoder<'_>) -> Decoded<Operation> {
    d.needs(90)?;
    d.allow(&["sync"]);
    let (leader, is_leader) = (d.as_target(d.first_result()?)?, d.second_result()?);
    let members = d.source(1, Type::U32)?;
    operation(move |warp, _, active| {
        let leaders = gather_members(warp, active, members)?.map(Mask::trailing_zeros);
        warp.registers.write(leader, active, leaders);
        warp.registers.set(is_leader, active, mask_of(|lane| leaders[lane] as usize == lane));
        Ok(())
    })
}

pub fn active_mask(d: &mut Decoder<'_>) -> Decoded<Operation> {
    let target = d.target(0)?;
    operation(move |warp, _, active| {
        warp.registers.write(target, active, [active; LANES]);
        Ok(())
    })
}
