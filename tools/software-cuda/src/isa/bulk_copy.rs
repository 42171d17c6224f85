//! TMA: `cp.async.bulk` and `cp.reduce.async.bulk`, on plain bytes and on tensors.
//!
//! A load's target is in flight until a wait on its mbarrier needs it. A store goes on reading its source until
//! `wait_group`, and reaches global memory only at a `wait_group` without `.read`, or when the block ends.

use super::decoder::{operation, unknown};
use super::mbarrier::reach;
use super::operands::Address;
use super::{Decoded, Decoder, Operation};
use crate::finding::Kind;
use crate::machine::{Agent, Block, BulkStore, CHUNK, Fallible, Fault, Manner, Reduction, Register, TensorMap};
use crate::machine::{Transfer, Warp, check_alignment, each_lane, swizzle};
use crate::number::Format;
use crate::ptx::{Space, Type};

const BOX_ALIGNMENT: usize = 128;

/// The side of a copy that lies in global memory.
enum Region {
    Bytes { start: Address, length: Register, element: Type },
    Box { map: Address, corner: Vec<Register>, im2col_offsets: Option<Vec<Register>> },
}

/// One thread's copy, chunk by chunk.
struct Route {
    /// Each chunk's address in shared memory, and its address and length in global memory unless it is out of bounds.
    chunks: Vec<(usize, Option<(u64, usize)>)>,
    element: Type,
    filler: [u8; CHUNK],
}

fn illegal(detail: &str) -> Box<Fault> {
    Fault::new(Kind::IllegalInstruction, detail)
}

fn tensor_map_bytes<'b>(block: &'b mut Block<'_>, (space, address): (Space, u64)) -> Fallible<&'b [u8]> {
    check_alignment(address, TensorMap::ALIGNMENT)?;
    match space {
        Space::Parameter => block.parameter(address, TensorMap::BYTES),
        Space::Global => Ok(block.global.bytes(block.card, address, TensorMap::BYTES)?),
        _ => Err(illegal("a tensor map must lie in the parameters or in global memory")),
    }
}

impl Region {
    fn route(&self, warp: &Warp, block: &mut Block<'_>, lane: usize, shared: usize, is_store: bool) -> Fallible<Route> {
        let value = |register: &Register| warp.registers.row(*register)[lane];
        match self {
            Self::Bytes { start, length, element } => {
                let (start, length) = (start.within(Space::Global, warp, lane)?, value(length) as usize);
                check_alignment(start, CHUNK)?;
                if !length.is_multiple_of(CHUNK) {
                    return Err(illegal("the size of a bulk copy must be a multiple of 16"));
                }
                let chunks = (0..length).step_by(CHUNK).map(|byte| (shared + byte, Some((start + byte as u64, CHUNK))));
                Ok(Route { chunks: chunks.collect(), element: *element, filler: [0; CHUNK] })
            }
            Self::Box { map, corner, im2col_offsets } => {
                let bytes = tensor_map_bytes(block, map.of(warp, lane))?;
                let map = TensorMap::read(bytes, corner.len(), im2col_offsets.is_some())?;
                let corner: Vec<i64> = corner.iter().map(|index| (value(index) as i32).into()).collect();
                let offsets: Vec<i64> = im2col_offsets.iter().flatten().map(|it| (value(it) as u16).into()).collect();
                if is_store && corner.iter().any(|&index| index < 0) {
                    return Err(illegal("the box of a store cannot start at a negative coordinate"));
                }
                route_box(&map, &corner, &offsets, shared)
            }
        }
    }
}

fn route_box(map: &TensorMap, corner: &[i64], offsets: &[i64], shared: usize) -> Fallible<Route> {
    check_alignment(shared as u64, BOX_ALIGNMENT)?;
    if corner[0] * map.element().bytes() as i64 % CHUNK as i64 != 0 {
        let detail = format!("the box starts at element {} of a row, which is no multiple of 16 bytes", corner[0]);
        return Err(Fault::new(Kind::Misaligned, detail));
    }
    let mut chunks = Vec::new();
    for row in map.rows(corner, offsets) {
        for byte in (0..map.row_bytes()).step_by(CHUNK) {
            chunks.push((swizzle(shared + chunks.len() * CHUNK, map.swizzle_span()), map.chunk(&row, byte)));
        }
    }
    Ok(Route { chunks, element: map.element(), filler: map.filler() })
}

pub fn bulk_copy(d: &mut Decoder<'_>) -> Decoded<Operation> {
    d.needs(90)?;
    d.allow(&["async", "tile", "noftz"]);
    match d.one_of(&["commit_group", "wait_group", "prefetch"]) {
        Some("commit_group") => operation(|warp, _, _| {
            warp.bulk_stores.committed += 1;
            Ok(())
        }),
        Some("wait_group") => wait(d),
        Some(_) => super::synchronise::hint(d),
        None => {
            d.cache_hints();
            d.cost = 400;
            match [d.space(), d.space()] {
                [Space::Shared, Space::Global] if d.has("mbarrier::complete_tx::bytes") => load(d),
                [Space::Global, Space::Shared] if d.has("bulk_group") => store(d),
                _ => unknown(),
            }
        }
    }
}

fn region(d: &mut Decoder<'_>, index: usize) -> Decoded<Region> {
    if !d.has("tensor") {
        let element = d.types().first().copied().unwrap_or(Type::Unsigned(8));
        return Ok(Region::Bytes { start: d.address(index, Space::Global)?, length: d.source(2, Type::U32)?, element });
    }
    let rank = d.take(|modifier| modifier.strip_suffix('d')?.parse::<usize>().ok());
    let corner = match d.bracketed(index)? {
        [_, corner] if Some(corner.items().len()) == rank => corner.items(),
        _ => return Err("the coordinates do not match the rank".into()),
    };
    Ok(Region::Box {
        map: d.address(index, Space::Generic)?,
        corner: corner.iter().map(|index| d.as_source(index, Type::U32)).collect::<Decoded<_>>()?,
        im2col_offsets: if d.has("im2col") { Some(d.sources(3, Type::U32)?) } else { None },
    })
}

fn load(d: &mut Decoder<'_>) -> Decoded<Operation> {
    let (target, region) = (d.address(0, Space::Shared)?, region(d, 1)?);
    let mbarrier = d.address(if matches!(region, Region::Box { .. }) { 2 } else { 3 }, Space::Shared)?;
    operation(move |warp, block, active| {
        each_lane(active, |lane| {
            let (mbarrier, writer) = (reach(mbarrier, warp, block, lane)?, warp.accessor(lane, Manner::InFlight));
            let route = region.route(warp, block, lane, target.shared(warp, lane)?, false)?;
            for &(shared, global) in &route.chunks {
                let mut bytes = route.filler;
                if let Some((address, length)) = global {
                    bytes[..length].copy_from_slice(block.global.bytes(block.card, address, length)?);
                    if route.element == Type::Float(Format::TF32) {
                        round_to_tf32(&mut bytes[..length]);
                    }
                }
                block.shared.write_by_async_proxy(&writer, shared, bytes)?;
            }
            let targets: Vec<_> = route.chunks.iter().map(|&(shared, _)| shared..shared + CHUNK).collect();
            block.mbarriers.at(mbarrier)?.track(Transfer { bytes: targets.len() * CHUNK, targets, arrivals: 0 });
            Ok(())
        })
    })
}

fn round_to_tf32(bytes: &mut [u8]) {
    for word in bytes.as_chunks_mut().0 {
        *word = (Format::TF32.nearest(f32::from_le_bytes(*word).into()) as u32).to_le_bytes();
    }
}

fn store(d: &mut Decoder<'_>) -> Decoded<Operation> {
    let reduction = match (d.has("reduce"), d.choice(&Reduction::NAMED)) {
        (false, None) => None,
        (true, Some(reduction)) if reduction != Reduction::Exchange => Some(reduction),
        _ => return unknown(),
    };
    let (region, source) = (region(d, 0)?, d.address(1, Space::Shared)?);
    operation(move |warp, block, active| {
        each_lane(active, |lane| {
            let route = region.route(warp, block, lane, source.shared(warp, lane)?, true)?;
            let reduction = reduction.map(|reduction| (reduction, route.element));
            if reduction.is_some_and(|(reduction, element)| !reduces_in_bulk(reduction, element)) {
                return Err(illegal("TMA has no such reduction for this type of element"));
            }
            for (shared, global) in route.chunks {
                let reader =
                    warp.asynchronous_reader(lane, Agent::bulk_stores(warp.index), warp.bulk_stores.open_group());
                // What lies outside the tensor is dropped, so it need not have been written.
                let Some((address, length)) = global else { continue };
                let bytes = block.shared.read_by_async_proxy(&reader, shared)?;
                block.global.bytes(block.card, address, length)?;
                warp.bulk_stores.push(BulkStore { address, bytes, length, reduction });
            }
            Ok(())
        })
    })
}

fn reduces_in_bulk(reduction: Reduction, element: Type) -> bool {
    match element {
        Type::Float(Format::F16 | Format::BF16) => {
            matches!(reduction, Reduction::Add | Reduction::Min | Reduction::Max)
        }
        Type::Float(Format::F32 | Format::F64) => reduction == Reduction::Add,
        Type::Unsigned(32 | 64) | Type::Signed(32 | 64) => true,
        _ => false,
    }
}

/// The lanes of a warp share their groups here, so one lane's wait serves the stores of another.
fn wait(d: &mut Decoder<'_>) -> Decoded<Operation> {
    let (only_for_reads, spared) = (d.has("read"), d.integer(0)? as u32);
    operation(move |warp, block, _| {
        let last = warp.bulk_stores.committed.saturating_sub(spared);
        warp.clock.raise(Agent::bulk_stores(warp.index), last);
        if !only_for_reads {
            warp.bulk_stores.retire(last).try_for_each(|store| store.land(block.global, block.card))?;
        }
        Ok(())
    })
}
