//! `wgmma`. Each warp computes its 16 rows when it issues the instruction. But the registers stay lent, and the reads
//! of shared memory stay open, until the `wait_group` that retires it. Any use that could tell the difference is a
//! finding.

use super::product::{Core, EMPTY_STRIP, Factor, SIDE, Shape, Sums, Tile, core_of_chunks, transposed};
use crate::finding::Kind;
use crate::isa::decoder::{operation, unknown};
use crate::isa::{Decoded, Decoder, Operation};
use crate::machine::{ALL_LANES, Agent, Block, CHUNK, Fallible, Fault, LANES, Predicate, Register, Stop, WHOLE_WARP};
use crate::machine::{Wait, Warp, swizzle};
use crate::ptx::{Operand, Type};

const WARPS_PER_GROUP: usize = 4;
/// A warp has two strips of rows, and every shape is two core matrices deep.
const STRIPS: usize = 2;
const CORES: usize = 2;

pub fn wgmma(d: &mut Decoder<'_>) -> Decoded<Operation> {
    d.needs_hopper()?;
    d.allow(&["sync", "aligned"]);
    let step = match d.one_of(&["fence", "commit_group", "wait_group", "mma_async"]) {
        Some("fence") => operation(|warp, _, _| {
            warp.wgmma.fences += 1;
            Ok(())
        }),
        Some("commit_group") => operation(|warp, block, _| {
            warp.wgmma.committed += 1;
            block.wgmma_commits[warp.index] = warp.wgmma.committed;
            Ok(())
        }),
        Some("wait_group") => wait(d.integer(0)? as u32),
        Some(_) => multiply(d),
        None => unknown(),
    }?;
    operation(move |warp, block, active| {
        if warp.index >= block.warps - block.warps % WARPS_PER_GROUP {
            return Err(Fault::new(Kind::PartialWarp, "the warp belongs to no whole warpgroup").into());
        }
        warp.gather_all(active)?;
        step(warp, block, active)
    })
}

/// A group completes for all four warps at once, so any one of them may then free its stage.
fn wait(spared: u32) -> Decoded<Operation> {
    operation(move |warp, block, _| {
        let (warpgroup, last) = (warp.index / WARPS_PER_GROUP, warp.wgmma.committed.saturating_sub(spared));
        if block.wgmma_commits[warpgroup * WARPS_PER_GROUP..][..WARPS_PER_GROUP].iter().any(|&it| it < last) {
            return Err(Stop::Wait(Wait::Warpgroup));
        }
        warp.wgmma.retired = last.max(warp.wgmma.retired);
        warp.clock.raise(Agent::wgmma(warpgroup), last);
        Ok(())
    })
}

/// A matrix in shared memory, as its descriptor gives it.
#[derive(Clone, Copy)]
struct Descriptor {
    start: usize,
    leading_offset: usize,
    stride_offset: usize,
    swizzle_span: usize,
    is_k_major: bool,
}

impl Descriptor {
    fn read(warp: &Warp, register: Register, is_k_major: bool) -> Fallible<Self> {
        let all = warp.registers.read::<u64>(register);
        if all != [all[0]; LANES] {
            return Err(Fault::new(Kind::IllegalInstruction, "the lanes differ in a matrix descriptor"));
        }
        if all[0] >> 49 & 7 != 0 {
            return Err(Fault::new(Kind::Unsupported, "a matrix descriptor's base offset is not modelled"));
        }
        let field = |shift: u32| (all[0] >> shift & 0x3fff) as usize * CHUNK;
        let swizzle_span = [CHUNK, 128, 64, 32][(all[0] >> 62) as usize];
        Ok(Self { start: field(0), leading_offset: field(16), stride_offset: field(32), swizzle_span, is_k_major })
    }

    /// The address of the first row of a strip's `nth` core matrix, before the swizzle. Its rows lie a span apart.
    fn core_address(&self, strip: usize, nth: usize) -> usize {
        let chunks = self.swizzle_span / CHUNK;
        let offset = match (self.is_k_major, chunks) {
            (_, 1) => strip * self.stride_offset + nth * self.leading_offset,
            (true, _) => strip * self.stride_offset + nth * CHUNK,
            (false, _) => strip / chunks * self.leading_offset + strip % chunks * CHUNK + nth * self.stride_offset,
        };
        self.start + offset
    }

    fn core(&self, warp: &Warp, block: &mut Block<'_>, strip: usize, nth: usize) -> Fallible<Core> {
        let agent = Agent::wgmma(warp.index / WARPS_PER_GROUP);
        let reader = warp.asynchronous_reader(WHOLE_WARP, agent, warp.wgmma.open_group());
        let (first, mut chunks) = (self.core_address(strip, nth), [[0; CHUNK]; SIDE]);
        for (row, chunk) in chunks.iter_mut().enumerate() {
            let address = swizzle(first + row * self.swizzle_span, self.swizzle_span);
            *chunk = block.shared.read_by_async_proxy(&reader, address)?;
        }
        let core = core_of_chunks(&chunks);
        Ok(if self.is_k_major { core } else { transposed(&core) })
    }
}

enum LeftOperand {
    Registers(Vec<Register>),
    Shared { descriptor: Register, is_k_major: bool },
}

struct Multiplication {
    sums: Sums,
    target: Vec<Register>,
    a: LeftOperand,
    b: Register,
    b_is_k_major: bool,
    factors: [Factor; 2],
    accumulates: Predicate,
    negates: bool,
    zero: Register,
}

fn multiply(d: &mut Decoder<'_>) -> Decoded<Operation> {
    let (shape, sums, target) = (Shape::of(d)?, Sums::of(d, d.ty(0)?)?, d.targets(0)?);
    let factors = [Factor::of(d, d.ty(1)?)?, Factor::of(d, d.ty(2)?)?];
    // Integers have no scales, and only 16-bit types can be transposed, so their operands may be absent.
    let flags: Vec<i64> = (4..d.operands.len()).map(|index| d.integer(index)).collect::<Decoded<_>>()?;
    let (scales, transposes) = flags.split_at(flags.len().min(2));
    let a = match d.operand(1)? {
        Operand::List(cores) if cores.len() == STRIPS * CORES => LeftOperand::Registers(d.sources(1, Type::U32)?),
        _ => LeftOperand::Shared { descriptor: d.source(1, Type::U64)?, is_k_major: transposes.first() != Some(&1) },
    };
    let fits = shape.m == 64 && shape.n <= 256 && target.len() == STRIPS * shape.n / SIDE * sums.registers_per_tile();
    if !fits || factors.iter().any(|it| CORES * it.core_depth != shape.k) || (shape.k != 16 && !transposes.is_empty()) {
        return unknown();
    }
    d.cost = 4 * shape.n as u32;
    let multiplication = Multiplication {
        sums,
        target,
        a,
        b: d.source(2, Type::U64)?,
        b_is_k_major: transposes.last() != Some(&1),
        factors,
        accumulates: d.predicate(3)?,
        negates: scales.iter().product::<i64>() < 0,
        zero: d.layout.literal(0),
    };
    operation(move |warp, block, _| Ok(multiplication.issue(warp, block)?))
}

impl Multiplication {
    fn left_core(&self, warp: &mut Warp, block: &mut Block<'_>, strip: usize, nth: usize) -> Fallible<Core> {
        match self.a {
            LeftOperand::Registers(ref cores) => {
                let register = cores[nth * STRIPS + strip];
                warp.wgmma.lend(register)?;
                Ok(*warp.registers.row(register))
            }
            LeftOperand::Shared { descriptor, is_k_major } => {
                let strip = warp.index % WARPS_PER_GROUP * STRIPS + strip;
                Descriptor::read(warp, descriptor, is_k_major)?.core(warp, block, strip, nth)
            }
        }
    }

    fn issue(&self, warp: &mut Warp, block: &mut Block<'_>) -> Fallible<()> {
        let [left, right] = self.factors;
        let (mut a_strips, mut b_strip) = ([EMPTY_STRIP; STRIPS], EMPTY_STRIP);
        for (strip, a_strip) in a_strips.iter_mut().enumerate() {
            for nth in 0..CORES {
                left.fill(a_strip, nth, &self.left_core(warp, block, strip, nth)?);
            }
        }
        self.target.iter().try_for_each(|&register| warp.wgmma.lend(register))?;

        let (b, width) = (Descriptor::read(warp, self.b, self.b_is_k_major)?, self.sums.registers_per_tile());
        let (accumulates, zeros) = (warp.registers.test(self.accumulates) == ALL_LANES, [self.zero; 2]);
        for (strip, targets) in self.target.chunks(STRIPS * width).enumerate() {
            for nth in 0..CORES {
                right.fill(&mut b_strip, nth, &b.core(warp, block, strip, nth)?);
            }
            for (a_strip, target) in a_strips.iter().zip(targets.chunks(width)) {
                let mut tile = Tile::product(a_strip, &b_strip, CORES * left.core_depth);
                if self.negates {
                    tile.negate();
                }
                self.sums.add(&mut warp.registers, &tile, if accumulates { target } else { &zeros }, target);
            }
        }
        Ok(())
    }
}
