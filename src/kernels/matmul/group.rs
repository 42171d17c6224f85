//! Products that share their left operand, in one launch.
//!
//! They are the batches of one product that is as wide as the widest. Or, for a sink that joins them, each cube takes
//! its tile of every one in turn.

use std::sync::Arc;

use cubecl::prelude::*;

use super::kernel::{Blueprint, multiply_staged, prepare};
use super::restricted::{Restricted, Restriction};
use super::{Product, ProductLaunch};
use crate::signature::Signature;
use crate::tile::{
    Arithmetic, Factors, Launcher, Load, Many, Members, MembersLaunch, MultiplyAdd, Output, OutputLaunch, Producer,
    ProductTile, QuantizedFactors, Refusal, RegisterTile, Schedule, Sink, Space, direct_mainloop, launch,
};
use crate::tune::{Family, Tunable};

pub struct Group {
    /// The first member, with the space of the launch.
    pub lead: Product,
    pub members: Vec<Product>,
    pub in_turn: bool,
}

impl Group {
    /// More rows repay a stage in shared memory, through which only plain members of one width pass.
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
        let can_stage = !in_turn && members.iter().all(|it| it.space.n == columns && it.quantization.is_none());
        let is_served = first.space.batch == 1 && m > 0 && (m <= Self::MAX_ROWS || can_stage) && k > 0;
        (is_served && members.iter().all(|it| reading(it) == reading(first) && it.space.n > 0)).then_some(())?;
        let lead = Product { operation, space: Space { batch, m, n: columns, k }, ..first.clone() };
        Some(Self { lead, members, in_turn })
    }

    pub fn family(&self) -> Arc<dyn Family> {
        let members = Restriction::Members { has_few_rows: self.lead.space.m <= Self::MAX_ROWS };
        let restriction = if self.in_turn { Restriction::InTurn } else { members };
        Arc::new(Restricted { products: self.lead.product_family(), restriction })
    }

    pub fn signature(&self) -> Signature {
        Signature { overlap: [1; 2], ..self.lead.signature() }
    }
}

/// A group, with a plan that its family admits.
pub struct GroupLaunch<'a> {
    pub lead: ProductLaunch<'a>,
    pub group: &'a Group,
}

impl Producer for GroupLaunch<'_> {
    fn launcher(&self) -> &Launcher<'_> {
        self.lead.launcher()
    }

    fn width(&self) -> usize {
        self.lead.width()
    }

    fn bindings(&self) -> usize {
        self.group.members.iter().map(|it| it.bindings(&self.launcher().executor.hardware)).sum()
    }

    fn launch<K: Sink>(&self, output: OutputLaunch<K>, address: AddressType) -> Result<(), Refusal> {
        let (Launcher { executor, grid, .. }, Group { members, in_turn, .. }) = (self.launcher(), self.group);
        let (plan, hardware, [left, right, _]) = (&self.lead.kernel, &executor.hardware, self.lead.widths);
        let range = members.iter().map(Product::index_range).fold(0, usize::max);
        let address = hardware.address_type(range)?.max(address);
        let columns = members.iter().map(|it| it.space.n).collect();
        let turns = TurnsLaunch::new(columns, if *in_turn { members.len() } else { 1 }, self.lead.blueprint());
        let (on, schedule, types) = ((executor, grid.cubes, plan.units(hardware)), grid.argument(), self.lead.types());
        // SAFETY: as for one product. The members' lines are alike, and a sink that takes them in turn has room for all.
        unsafe {
            match members.iter().map(|it| self.lead.quantized_factors(it)).collect::<Option<Vec<_>>>() {
                Some(factors) => {
                    launch!(
                        on,
                        tile_quantized_product_group::<K>(address, left, output, factors, turns, schedule, types[0])
                    );
                }
                None => {
                    let factors = MembersLaunch::new(members.iter().map(|it| self.lead.factors(it)).collect());
                    launch!(on, tile_product_group::<K>(address, left, right, output, factors, turns, schedule, types));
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
    blueprint: Blueprint,
}

#[cube(launch, launch_unchecked, address_type = "dynamic")]
fn tile_product_group<K: Sink, A: Numeric, B: Numeric, S: Numeric, L: Size, R: Size>(
    output: &mut Output<K>,
    members: &Members<Factors<A, B, S, L, R>>,
    turns: &Turns,
    schedule: &Schedule,
    #[define(A, B, S)] _types: [ElemType; 3],
) {
    let blueprint = comptime![turns.blueprint];
    prepare(blueprint);
    if comptime![blueprint.ring.load == Load::Direct] {
        multiply_each::<K, Factors<A, B, S, L, R>, MultiplyAdd>(output, &members.each, turns, schedule);
    } else {
        if schedule.is_idle() {
            terminate!();
        }
        multiply_staged::<K, S, L, R, Members<Factors<A, B, S, L, R>>>(
            output,
            members,
            &schedule.job(0),
            true,
            blueprint,
        );
    }
}

#[cube(launch, launch_unchecked, address_type = "dynamic")]
fn tile_quantized_product_group<K: Sink, A: Numeric, L: Size>(
    output: &mut Output<K>,
    members: &Many<QuantizedFactors<A, A, L>>,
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
        let job = schedule.job_in_later_batch(turn);
        let mut tile = RegisterTile::zeroed(comptime![turns.blueprint.partitioning]);
        #[unroll]
        for nth in 0..members.len() {
            if job.batch == nth && job.n < turns.columns[nth] {
                direct_mainloop::<F, Direct>(&mut tile, members.index(nth), &job);
                tile.clear_from(turns.columns[nth], job.n);
            }
        }
        RegisterTile::store::<K>(&mut tile, output, &job);
    }
}
