//! Stretches of the queue that one kernel runs, though other operations may lie among their own.

mod arithmetic;
mod group;
mod pairs;
mod rows;
mod segment;
mod trail;

use burn_cubecl::CubeDevice;
use burn_ir::OperationIr;

use self::group::Group;
use self::pairs::Pairs;
use self::rows::Rows;
use self::segment::{Attempted, Compute};
use super::attention;
use super::segment::{Segment, Turn};

/// What follows the queue from one operation on, until it knows what it has.
#[derive(Clone)]
pub struct Pattern {
    /// The position of that operation.
    pub start: usize,
    is_open: bool,
    kind: Kind,
}

#[derive(Clone)]
enum Kind {
    Attention(Box<attention::Pattern>),
    Group(Group),
    Pairs(Pairs),
    Rows(Rows),
}

impl Pattern {
    /// Those that have yet to [take](Self::take) `operation`, and could begin with it. An earlier one is preferred.
    pub fn starting(start: usize, operation: &OperationIr) -> impl Iterator<Item = Self> {
        let kinds = [
            attention::Pattern::starting(operation).map(|it| Kind::Attention(Box::new(it))),
            Group::starting(operation, true).map(Kind::Group),
            Group::starting(operation, false).map(Kind::Group),
            Pairs::starting(operation).map(Kind::Pairs),
            Rows::starting(operation, true).map(Kind::Rows),
            Rows::starting(operation, false).map(Kind::Rows),
        ];
        kinds.into_iter().flatten().map(move |kind| Self { start, is_open: true, kind })
    }

    /// Whether it has found something, or still may.
    pub fn take(&mut self, operation: &OperationIr) -> bool {
        self.is_open = self.is_open
            && match &mut self.kind {
                Kind::Attention(it) => it.take(operation) && !it.is_whole(),
                Kind::Group(it) => it.take(operation),
                Kind::Pairs(it) => it.take(operation),
                Kind::Rows(it) => it.take(operation),
            };
        self.is_open || self.is_found()
    }

    /// Whether later operations may add to it.
    pub fn is_open(&self) -> bool {
        self.is_open
    }

    pub fn is_found(&self) -> bool {
        match &self.kind {
            Kind::Attention(it) => it.is_whole(),
            Kind::Group(Group { trail, .. }) | Kind::Pairs(Pairs { trail, .. }) | Kind::Rows(Rows { trail, .. }) => {
                !trail.found().is_empty()
            }
        }
    }

    /// When each operation runs, up to the last of what it has found.
    pub fn turns(&self) -> Vec<Turn> {
        match &self.kind {
            Kind::Attention(it) => it.turns(),
            Kind::Group(Group { trail, .. }) | Kind::Pairs(Pairs { trail, .. }) | Kind::Rows(Rows { trail, .. }) => {
                trail.found().to_vec()
            }
        }
    }

    pub fn segment(&self, device: &CubeDevice, own: Vec<OperationIr>) -> Box<dyn Segment> {
        let compute: Compute = match &self.kind {
            Kind::Attention(it) => {
                let found = it.found();
                Box::new(move |tuner, _, context| found.compute(tuner, context))
            }
            Kind::Group(it) if it.is_gated => Box::new(group::compute_gated),
            Kind::Group(_) => Box::new(group::compute_apart),
            Kind::Pairs(_) => Box::new(pairs::compute),
            Kind::Rows(it) if it.is_by_channel() => Box::new(rows::compute_by_channel),
            Kind::Rows(_) => Box::new(rows::compute_by_token),
        };
        Box::new(Attempted::new(device.clone(), own, compute))
    }
}
