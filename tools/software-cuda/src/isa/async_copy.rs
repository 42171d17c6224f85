//! `cp.async`. Its target is in flight, and so a hazard to touch, until the wait that completes its group.

use super::decoder::{operation, unknown};
use super::mbarrier::reach;
use super::memory::{ACCESS_COST, with_size};
use super::operands::Address;
use super::{Decoded, Decoder, Operation};
use crate::finding::Kind;
use crate::machine::{Fault, Manner, Predicate, Register, Transfer, check_alignment, each_lane, lanes_of};
use crate::ptx::{Space, Type};

pub fn async_copy(d: &mut Decoder<'_>) -> Decoded<Operation> {
    d.needs(80)?;
    match (d.has("async"), d.one_of(&["commit_group", "wait_group", "wait_all", "mbarrier"])) {
        (false, _) => unknown(),
        (_, Some("commit_group")) => operation(|warp, _, active| {
            lanes_of(active).for_each(|lane| warp.copies[lane].committed += 1);
            Ok(())
        }),
        (_, Some("wait_group")) => wait(Some(d.integer(0)? as u32)),
        (_, Some("wait_all")) => wait(None),
        (_, Some(_)) => arrive_when_complete(d),
        (_, None) => copy(d),
    }
}

/// Completes all but the `spared` latest groups, or else even the copies that are in no group yet.
fn wait(spared: Option<u32>) -> Decoded<Operation> {
    operation(move |warp, block, active| {
        for lane in lanes_of(active) {
            let (finisher, copies) = (warp.accessor(lane, Manner::Copied).access, &mut warp.copies[lane]);
            let last = spared.map_or(u32::MAX, |spared| copies.committed.saturating_sub(spared));
            copies.retire(last).for_each(|target| block.shared.land(finisher, &target));
        }
        Ok(())
    })
}

fn arrive_when_complete(d: &mut Decoder<'_>) -> Decoded<Operation> {
    d.allow(&["arrive"]);
    let (is_expected, space) = (d.has("noinc"), d.space());
    let address = d.address(0, space)?;
    operation(move |warp, block, active| {
        each_lane(active, |lane| {
            let address = reach(address, warp, block, lane)?;
            let mbarrier = block.mbarriers.at(address)?;
            if !is_expected {
                mbarrier.expect_arrival()?;
            }
            mbarrier.track(Transfer { targets: warp.copies[lane].retire(u32::MAX).collect(), bytes: 0, arrivals: 1 });
            Ok(())
        })
    })
}

struct Copy {
    target: Address,
    source: Address,
    /// The rest of the target is filled with zeros.
    source_bytes: Register,
    ignores_source: Predicate,
}

fn copy(d: &mut Decoder<'_>) -> Decoded<Operation> {
    d.cost = 2 * ACCESS_COST;
    let (skips_l1, bytes) = (d.has("cg"), d.integer(2)?);
    if !matches!((bytes, skips_l1), (16, _) | (4 | 8, false))
        || [d.space(), d.space()] != [Space::Shared, Space::Global]
    {
        return unknown();
    }
    let mut copy = Copy {
        target: d.address(0, Space::Shared)?,
        source: d.address(1, Space::Global)?,
        source_bytes: d.source(2, Type::U32)?,
        ignores_source: Predicate::FALSE,
    };
    if d.operands.len() - usize::from(d.cache_hints()) > 3 {
        if d.is_predicate(d.operand(3)?) {
            copy.ignores_source = d.predicate(3)?;
        } else {
            copy.source_bytes = d.source(3, Type::U32)?;
        }
    }
    with_size!(bytes, copy_sized(copy))
}

fn copy_sized<const N: usize>(copy: Copy) -> Decoded<Operation> {
    operation(move |warp, block, active| {
        let (targets, sources) = (copy.target.all(warp), copy.source.all(warp));
        let (lengths, ignored) = (*warp.registers.row(copy.source_bytes), warp.registers.test(copy.ignores_source));
        each_lane(active, |lane| {
            let length = if ignored >> lane & 1 == 1 { 0 } else { lengths[lane] as usize };
            let (target, mut bytes) = (targets[lane] as u32 as usize, [0; N]);
            if length > N {
                return Err(Fault::new(Kind::IllegalInstruction, format!("a copy of {N} bytes cannot read {length}")));
            }
            if length > 0 {
                check_alignment(sources[lane], N)?;
                bytes[..length].copy_from_slice(block.global.bytes(block.card, sources[lane], length)?);
            }
            block.shared.write(&warp.accessor(lane, Manner::InFlight), target, bytes)?;
            warp.copies[lane].push(target..target + N);
            Ok(())
        })
    })
}
