//! The product's plans, which convolutions and custom kernels share.

use super::cost;
use super::self_check::self_check;
use crate::signature::Signature;
use crate::tile::{
    Class, Cut, Executor, GROUP_PLANES, Hardware, Instruction, Load, Merge, Partitioning, Path, Plan, Readback,
    Refusal, Scheme, Space,
};
use crate::tune::Family;
use crate::tune::cost::Demand;

#[derive(Clone, Copy, PartialEq)]
pub enum ProductFamily {
    AnyLoad,
    /// For windows, packed weights, groups and operands that are cast, which no tensor map serves.
    Gathered,
    /// For arithmetic other than a multiply-add, which only a unit's own registers can do.
    DirectOnly,
    /// For a right operand of codes, which are packed along `k` or across it.
    Quantized {
        scheme: Scheme,
        along_k: bool,
    },
}

impl Family for ProductFamily {
    fn kernels(&self, bucket: &Signature, hardware: &Hardware) -> Vec<(Plan, Demand)> {
        let suits = |plan: &Plan| *self == Self::AnyLoad || !matches!(plan.load, Load::Tma(_));
        // Of operands that are cast, only a right one can wait in registers beside asynchronous copies.
        let suits =
            |plan: &Plan| suits(plan) && (bucket.cast_from(0).is_none() || !matches!(plan.load, Load::Async(_)));
        let kernels = generate(bucket, hardware).into_iter().filter(|it| suits(it) && self.check(it, hardware).is_ok());
        let borders = if *self == Self::Gathered { 2 } else { 0 };
        kernels.filter_map(|plan| Some((plan, cost::product_step(bucket, &plan, borders, hardware)?))).collect()
    }

    /// One worker takes a cell's terms from first to last, with an instruction that only the type selects. The tiles
    /// are then free to follow the batch, since they change no sum.
    fn batch_invariant(&self, bucket: &Signature, hardware: &Hardware) -> Vec<(Plan, Demand)> {
        let on_fragments = *self != Self::DirectOnly && cost::favours_fragments(bucket.element, hardware);
        // A quantized product adds its terms in groups, which a unit's runs decide.
        let groups_alike = |Plan { partitioning: p, load, .. }: &Plan| match *self {
            Self::Quantized { scheme, along_k } => {
                let (packed, other) = if along_k { (p.k, p.n) } else { (p.n, p.k) };
                *load == Load::Direct && packed.registers == scheme.per_word() && (along_k || other.registers == 4)
            }
            _ => true,
        };
        let keeps_order = |(plan, _): &(Plan, Demand)| match plan.instruction {
            Instruction::Matrix | Instruction::Mma => on_fragments,
            Instruction::Wgmma => false,
            Instruction::Fma => !on_fragments && plan.partitioning.k.workers() == 1 && groups_alike(plan),
        };
        self.kernels(bucket, hardware).into_iter().filter(keeps_order).collect()
    }

    fn check(&self, plan: &Plan, _: &Hardware) -> Result<(), Refusal> {
        if let Self::Quantized { scheme, along_k } = *self {
            let packed = if along_k { plan.partitioning.k } else { plan.partitioning.n };
            let codes = if plan.load == Load::Direct { packed.registers } else { packed.tile() };
            Refusal::unless(codes.is_multiple_of(scheme.per_word()), "codes are loaded in whole words")?;
            Refusal::unless(!matches!(plan.load, Load::Tma(_)), "no tensor map describes codes")?;
        }
        Refusal::unless(
            *self != Self::DirectOnly || plan.load == Load::Direct,
            "a custom kernel loads directly into registers",
        )
    }

    /// No self-check covers stream-K, whose ordering between cubes a small product would not strain.
    fn runs_untimed(&self, plan: &Plan) -> bool {
        matches!(plan.load, Load::Direct | Load::Staged(_) | Load::Async(_) | Load::Tma(_))
            && matches!(plan.merge, Merge::Whole | Merge::Atomic(_) | Merge::TmaAtomic(_) | Merge::Workspace(_))
    }

    fn self_check(&self, executor: &Executor, path: Path) -> Result<Readback<()>, Refusal> {
        self_check(executor, path)
    }
}

/// Every kernel that the device can run, each with [`Merge::Whole`].
fn generate(bucket: &Signature, hardware: &Hardware) -> Vec<Plan> {
    let line = hardware.line(bucket.element);
    let mut plans = Vec::new();
    let mut add = |levels: Levels, instruction, loads: &[Load]| {
        // Whole words of codes must be on offer, however few the columns or the terms.
        let least = bucket.scheme().map_or(1, |it| it.per_word());
        let space = Space {
            n: bucket.space.n.max(if bucket.along_k[1] { 1 } else { least }),
            k: bucket.space.k.max(least),
            ..bucket.space
        };
        for partitioning in levels.partitionings(&space) {
            let each = loads.iter().map(|&load| Plan { partitioning, instruction, load, merge: Merge::Whole });
            plans.extend(each.filter(|plan| plan.check_tiles(bucket.element, hardware).is_ok()));
        }
    };
    let staged = [Load::Staged(1), Load::Staged(2)];
    let on_cpu = hardware.class != Class::Gpu;

    let direct = Levels {
        planes: match hardware.class {
            Class::Gpu => vec![[1, 1, 1], [4, 1, 1], [1, 4, 1], [1, 1, 4], [1, 1, 8]],
            Class::Cpu => vec![[1, 1, 1]],
            Class::Threads => factorings(hardware.max_units),
        },
        units: factorings(hardware.plane),
        kept_registers: if on_cpu { &[1, 2, 3, 4, 6, 8, 12, 16, 24, 32] } else { &[1, 2, 4, 8, 16] },
        k_registers: if on_cpu { &[1, 2, 4, 8, 16] } else { &[4, 8, 16] },
        widths: if on_cpu { vec![1, line] } else { vec![line] },
    };
    let direct = match bucket.scheme() {
        Some(_) => Levels {
            kept_registers: &[1, 2, 4, 8, 16, 32],
            k_registers: &[1, 2, 4, 8, 16, 32],
            widths: vec![line],
            ..direct
        },
        None => direct,
    };
    add(direct, Instruction::Fma, &[Load::Direct]);

    let flat = |count| factorings(count).into_iter().filter(|[_, _, k]| *k == 1);
    let shared = Levels {
        planes: [4, 8].into_iter().flat_map(flat).collect(),
        units: flat(hardware.plane).collect(),
        kept_registers: &[2, 4, 8],
        k_registers: &[8, 16, 32],
        widths: vec![line],
    };
    add(shared, Instruction::Fma, &staged);

    if let Some((instruction, fragment)) = hardware.matrix_instruction(bucket.element) {
        let is_mma = instruction == Instruction::Mma;
        let fragments = Levels {
            planes: [1, 2, 4, 8].into_iter().flat_map(flat).collect(),
            units: vec![fragment],
            kept_registers: if is_mma { &[1, 2, 4, 8] } else { &[1, 2, 4] },
            k_registers: if is_mma { &[1, 2, 4, 8, 16] } else { &[1, 2, 4, 8] },
            widths: vec![hardware.line(bucket.element)],
        };
        let rings = [staged[0], staged[1], Load::Async(3), Load::Async(4), Load::Tma(3), Load::Tma(4)];
        add(fragments, instruction, if is_mma { &rings } else { &staged });
    }

    let is_read = bucket.along_k.iter().all(|along_k| Instruction::Wgmma.reads(bucket.element, *along_k));
    if let Some(fragment) = hardware.fragment(Instruction::Wgmma, bucket.element).filter(|_| is_read) {
        let groups = Levels {
            planes: vec![[GROUP_PLANES, 1, 1], [2 * GROUP_PLANES, 1, 1]],
            units: vec![fragment],
            kept_registers: &[1, 2, 4, 8, 16, 32],
            k_registers: if bucket.fp8().is_some() { &[1, 2, 4] } else { &[4, 8] },
            widths: vec![line],
        };
        let (asynchronous, by_tma) = ([3, 4].map(Load::Async), [3, 4, 6, 8].map(Load::Tma));
        add(groups, Instruction::Wgmma, &[&[Load::FALLBACK][..], &asynchronous, &by_tma].concat());
    }
    plans
}

/// The choices at each level, with counts in the order `m`, `n`, `k`.
struct Levels {
    planes: Vec<[usize; 3]>,
    units: Vec<[usize; 3]>,
    kept_registers: &'static [usize],
    k_registers: &'static [usize],
    widths: Vec<usize>,
}

impl Levels {
    fn partitionings(&self, space: &Space) -> Vec<Partitioning> {
        let mut found = Vec::new();
        for planes in &self.planes {
            for units in &self.units {
                let cuts = |axis: usize, registers, extent| cuts(planes[axis], units[axis], registers, extent);
                let (ns, ks) = (cuts(1, self.kept_registers, space.n), cuts(2, self.k_registers, space.k));
                for m in cuts(0, self.kept_registers, space.m) {
                    for (&n, &k) in ns.iter().flat_map(|n| ks.iter().map(move |k| (n, k))) {
                        found.extend(self.widths.iter().map(|&width| Partitioning { m, n, k, width }));
                    }
                }
            }
        }
        found
    }
}

/// Register counts in rising order, up to the first whose tile covers the axis.
fn cuts(planes: usize, units: usize, registers: &[usize], extent: usize) -> Vec<Cut> {
    let all = registers.iter().map(|&count| Cut::new(planes, units, count));
    let useful = all.clone().position(|cut| cut.tile() >= extent).map_or(registers.len(), |last| last + 1);
    all.take(useful).collect()
}

/// Every way to write a power of two as a product of three.
fn factorings(count: usize) -> Vec<[usize; 3]> {
    let power = count.ilog2();
    (0..=power).flat_map(|m| (0..=power - m).map(move |n| [1 << m, 1 << n, 1 << (power - m - n)])).collect()
}
