//! Products of few rows that share their left operand, in one launch.
//!
//! They are the batches of one product that is as wide as the widest. Or, for a sink that joins them, each cube takes
//! its tile of every one in turn.

use std::sync::Arc;

use cubecl::prelude::*;

use super::{Launch, Product, ProductFamily};
use crate::signature::Signature;
use crate::tile::{
    Arithmetic, Executor, Factors, Hardware, Launcher, Load, Merge, MultiplyAdd, Output, OutputLaunch, Partitioning,
    Path, Plan, Producer, QuantizedFactors, Refusal, RegisterTile, Schedule, Sink, Space, direct_mainloop, launch,
};
use crate::tune::cost::Demand;
use crate::tune::{Family, Tunable};

pub struct Group {
    /// The first member, with the space of the launch.
    pub lead: Product,
    pub members: Vec<Product>,
    pub in_turn: bool,
}

impl Group {
    /// More rows repay a stage in shared memory, and then a launch for each product matters less.
    pub const MAX_ROWS: usize = 4;

    /// If one kernel reads all their weights. Each member's results get `columns` of a row.
    pub fn new(operation: &'static str, members: Vec<Product>, columns: usize, in_turn: bool) -> Option<Self> {
        let reading = |Product { space, rhs, quantization, .. }: &Product| {
            let codes = quantization.as_ref().map(|it| (it.scheme, it.line(rhs, 128)));
            let line = codes.map_or_else(
                || rhs.projection.line_width(rhs.aligned_bytes() / rhs.element.bytes(), rhs.len()),
                |it| it.1,
            );
            (Space { n: 0, ..*space }, rhs.element, rhs.projection.runs_along_k(), codes, line)
        };
        let (first, batch) = (members.first()?, if in_turn { 1 } else { members.len() });
        let Space { m, k, .. } = first.space;
        let is_served = first.space.batch == 1 && (1..=Self::MAX_ROWS).contains(&m) && k > 0;
        (is_served && members.iter().all(|it| reading(it) == reading(first) && it.space.n > 0)).then_some(())?;
        let lead = Product { operation, space: Space { batch, m, n: columns, k }, ..first.clone() };
        Some(Self { lead, members, in_turn })
    }

    pub fn family(&self) -> Arc<dyn Family> {
        Arc::new(GroupFamily { products: self.lead.product_family(), splits: !self.in_turn })
    }

    pub fn signature(&self) -> Signature {
        Signature { overlap: [1; 2], ..self.lead.signature() }
    }
}

struct GroupFamily {
    products: ProductFamily,
    splits: bool,
}

impl Family for GroupFamily {
    fn kernels(&self, bucket: &Signature, hardware: &Hardware) -> Vec<(Plan, Demand)> {
        self.products.kernels(bucket, hardware).into_iter().filter(|it| it.0.load == Load::Direct).collect()
    }

    /// A row would take this kernel alone, and another one in a batch.
    fn batch_invariant(&self, _: &Signature, _: &Hardware) -> Vec<(Plan, Demand)> {
        Vec::new()
    }

    fn check(&self, plan: &Plan, hardware: &Hardware) -> Result<(), Refusal> {
        self.products.check(plan, hardware)?;
        Refusal::unless(plan.load == Load::Direct, "a group of products loads directly into registers")?;
        let merges = plan.merge == Merge::Whole || (self.splits && !matches!(plan.merge, Merge::StreamK(_)));
        Refusal::unless(merges, "a group of products has no such merge")
    }

    fn runs_untimed(&self, plan: &Plan) -> bool {
        self.products.runs_untimed(plan)
    }

    fn self_check(&self, executor: &Executor, path: Path) -> Result<(), Refusal> {
        self.products.self_check(executor, path)
    }
}

/// A group, with a plan that its family admits.
pub struct GroupLaunch<'a> {
    pub lead: Launch<'a>,
    pub group: &'a Group,
}

impl Producer for GroupLaunch<'_> {
    fn launcher(&self) -> &Launcher<'_> {
        self.lead.launcher()
    }

    fn width(&self) -> usize {
        self.lead.width()
    }

    fn launch<K: Sink>(&self, output: OutputLaunch<K>, address: AddressType) -> Result<(), Refusal> {
        let (Launcher { executor, grid, .. }, Group { members, in_turn, .. }) = (self.launcher(), self.group);
        let (plan, hardware, [left, right, _]) = (&self.lead.kernel, &executor.hardware, self.lead.widths);
        let range = members.iter().map(Product::index_range).fold(0, usize::max);
        let (address, stored) = (hardware.address_type(range)?.max(address), members[0].element().stored());
        let columns = members.iter().map(|it| it.space.n).collect();
        let turns = TurnsLaunch::new(columns, if *in_turn { members.len() } else { 1 }, plan.partitioning);
        let (on, schedule) = ((executor, grid.cubes, plan.units(hardware)), grid.argument());
        // SAFETY: as for one product. The members' lines are alike, and a sink that takes them in turn has room for all.
        unsafe {
            match members.iter().map(|it| self.lead.quantized_factors(it)).collect::<Option<Vec<_>>>() {
                Some(factors) => {
                    let factors = factors.into_iter().collect();
                    launch!(
                        on,
                        tile_quantized_product_group::<K>(address, left, output, factors, turns, schedule, stored)
                    );
                }
                None => {
                    let factors = members.iter().map(|it| self.lead.factors(it)).collect();
                    launch!(
                        on,
                        tile_product_group::<K>(address, left, right, output, factors, turns, schedule, stored)
                    );
                }
            }
        }
        Ok(())
    }
}

#[derive(CubeType, CubeLaunch)]
struct Turns {
    /// Each member's.
    columns: Sequence<usize>,
    count: usize,
    #[cube(comptime)]
    partitioning: Partitioning,
}

#[cube(launch, launch_unchecked, address_type = "dynamic")]
fn tile_product_group<K: Sink, A: Numeric, L: Size, R: Size>(
    output: &mut Output<K>,
    members: &Sequence<Factors<A, A, A, L, R>>,
    turns: &Turns,
    schedule: &Schedule,
    #[define(A)] _type: ElemType,
) {
    multiply_each::<K, Factors<A, A, A, L, R>, MultiplyAdd>(output, members, turns, schedule);
}

#[cube(launch, launch_unchecked, address_type = "dynamic")]
fn tile_quantized_product_group<K: Sink, A: Numeric, L: Size>(
    output: &mut Output<K>,
    members: &Sequence<QuantizedFactors<A, A, L>>,
    turns: &Turns,
    schedule: &Schedule,
    #[define(A)] _type: ElemType,
) {
    multiply_each::<K, QuantizedFactors<A, A, L>, MultiplyAdd>(output, members, turns, schedule);
}

/// What lies past a member's last column is zero under every plan, so that the tuner can compare them.
#[cube]
fn multiply_each<K: Sink, F: CubeType, Direct: Arithmetic<F>>(
    output: &mut Output<K>,
    members: &Sequence<F>,
    turns: &Turns,
    schedule: &Schedule,
) {
    if CUBE_POS >= schedule.cubes {
        terminate!();
    }
    for turn in 0..turns.count {
        let job = schedule.job(0).in_later_batch(turn);
        let mut tile = RegisterTile::zeroed(comptime![turns.partitioning]);
        #[unroll]
        for nth in 0..members.len() {
            if job.batch == nth && job.n < turns.columns[nth] {
                direct_mainloop::<F, Direct>(&mut tile, members.index(nth), &job);
                tile.clear_from(turns.columns[nth], job.n);
            }
        }
        tile.store::<K>(output, &job);
    }
}
