//! The one scheduler. Rules claim nodes, Burn's fusers take what is left, and the steps run in an order that respects
//! every read and every write in place. A kernel that declines has its nodes scheduled again, under the later rules.

use std::collections::HashMap;
use std::sync::Arc;

use burn::backend::DType;
use burn_cubecl::CubeDevice;
use burn_cubecl::fusion::CubeFusionHandle;
use burn_cubecl::tensor::CubeTensor;
use burn_ir::{OperationIr, ScalarIr};
use cubecl::server::Handle;

use super::context::{self, Context, Fallback};
use super::graph::{Graph, Op, Set, Value};
use super::guards::OnBurn;
use super::matching::Match;
use super::streams;
use crate::tile::is_same_memory;
use crate::tune::Tuner;

/// Looks for its pattern at a node. If that is there, it gives the kernel for the nodes that it has made its own.
pub type Rule = fn(&mut Match<'_>) -> Option<Kernel>;

/// Runs a rule's nodes, now that sizes, strides and scalars are known. If it gives `None`, it has left them to others.
pub type Kernel = Box<dyn FnMut(&mut Running<'_>) -> Option<()> + Send>;

pub fn kernel(run: impl FnMut(&mut Running<'_>) -> Option<()> + Send + 'static) -> Option<Kernel> {
    Some(Box::new(run))
}

/// What all steps of one block share.
#[derive(Clone, Copy)]
pub struct Setting<'a> {
    pub graph: &'a Graph,
    pub device: &'a CubeDevice,
    pub tuner: &'a Arc<Tuner>,
}

/// The `rules` of a claim are those after its own, which get its nodes if its kernel declines.
enum Work {
    Claimed { kernel: Kernel, anchor: usize, rules: &'static [Rule], fallbacks: HashMap<Set, Schedule> },
    Left(OnBurn),
}

/// One step of a schedule.
struct Turn {
    nodes: Set,
    operations: Vec<OperationIr>,
    work: Work,
    /// What it reads, and the tensors that end in it. They are found at its first run, since most steps are only weighed.
    uses: Option<(streams::Inputs, Vec<Value>)>,
}

pub struct Schedule {
    steps: Vec<Turn>,
    /// The nodes whose steps could change if more operations came.
    unsettled: Set,
}

impl Schedule {
    pub fn new(setting: Setting<'_>, nodes: Set, rules: &'static [Rule]) -> Self {
        Self::unless(setting, nodes, rules, |_| false).expect("nothing stops it")
    }

    /// How many operations from the first can run now, whatever comes after them. They hold one step that does work, since
    /// Burn fails all results of a block for an error in any. With `is_full`, the graph can wait no longer.
    pub fn settled(setting: Setting<'_>, rules: &'static [Rule], is_full: bool) -> Option<usize> {
        let graph = setting.graph;
        let working = graph.those(graph.all(), |it| it.effort > 0);
        let holds_head =
            |it: Set| !is_full && it.first().is_some_and(|first| first <= working.first().unwrap_or(first));
        let Self { steps, unsettled } = Self::unless(setting, graph.all(), rules, holds_head)?;
        let mut end = working.first().map_or(graph.nodes.len(), |it| it + 1);
        while let Some(cut) = steps.iter().find(|it| it.nodes.first() < Some(end) && it.nodes.end() > end) {
            end = cut.nodes.end();
        }
        (is_full || unsettled.first().is_none_or(|it| it >= end)).then_some(end)
    }

    /// It gives up as soon as `stops` holds for the unsettled nodes.
    fn unless(setting: Setting<'_>, nodes: Set, rules: &'static [Rule], stops: impl Fn(Set) -> bool) -> Option<Self> {
        let (graph, mut free, mut unsettled) = (setting.graph, nodes, Set::default());
        let (mut claims, mut claimed) = (Vec::new(), Vec::new());
        for (nth, anchor) in (0..rules.len()).flat_map(|nth| nodes.positions().map(move |it| (nth, it))) {
            let mut m = Match::new(graph, setting.device, anchor, free, &claims);
            let kernel = free.has(anchor).then(|| rules[nth](&mut m)).flatten().filter(|_| m.can_run(m.own));
            unsettled |= if m.waits { m.own } else { Set::default() };
            if m.waits && stops(unsettled) {
                return None;
            }
            let Some(kernel) = kernel else { continue };
            // The drop of an intermediate has to be in the same block, where it shows that nothing else needs that tensor.
            let is_own = |it: Value| graph.maker(it, m.own).is_some() && graph.is_private(it, m.own);
            let own = m.own | graph.those(free, |it| matches!(it.op, Op::Drop) && is_own(it.inputs[0]));
            let work = Work::Claimed { kernel, anchor, rules: &rules[nth + 1..], fallbacks: HashMap::new() };
            claimed.push(Turn { nodes: own, operations: graph.operations(own), work, uses: None });
            claims.push(own);
            free = free - own;
        }

        let mut schedule = Self { steps: Vec::new(), unsettled };
        let (mut left, mut for_burn) = (nodes, Vec::new());
        while !left.is_empty() {
            let is_ready = |own: Set| graph.each(own).all(|it| !it.ancestors.meets(left - own));
            // Steps keep to the queue's order where they can, so that Burn's fusers get their operations together.
            let turn = |own: &Set| {
                graph.those(*own, |it| !matches!(it.op, Op::Drop)).end().max(own.first().map_or(0, |it| it + 1))
            };
            let candidates = claims.iter().copied().chain(free.positions().map(Set::of)).filter(|it| it.meets(left));
            let next = candidates.filter(|it| is_ready(*it)).min_by_key(turn).expect("claims leave no cycle");
            match claimed.iter().position(|it| it.nodes == next) {
                Some(nth) => {
                    schedule.leave_to_burn(setting, &std::mem::take(&mut for_burn));
                    schedule.steps.push(claimed.swap_remove(nth));
                }
                None => for_burn.extend(next.first()),
            }
            left = left - next;
        }
        schedule.leave_to_burn(setting, &for_burn);
        Some(schedule)
    }

    fn leave_to_burn(&mut self, Setting { graph, device, .. }: Setting<'_>, mut positions: &[usize]) {
        while !positions.is_empty() {
            let (on_burn, is_open) = OnBurn::head(device, graph, positions);
            let nodes: Set = on_burn.positions.iter().copied().collect();
            let is_last =
                graph.nodes[positions.iter().max().expect("there is one") + 1..].iter().all(|it| it.effort == 0);
            self.unsettled |= if is_open && is_last { nodes } else { Set::default() };
            let operations = on_burn.positions.iter().map(|it| graph.nodes[*it].ir.clone()).collect();
            positions = &positions[on_burn.positions.len()..];
            self.steps.push(Turn { nodes, operations, work: Work::Left(on_burn), uses: None });
        }
    }

    /// A rule has already told the report why the `reported` nodes run on Burn.
    pub fn run(&mut self, setting: Setting<'_>, context: &mut Context, fallback: Fallback<'_>, reported: Set) {
        for Turn { nodes, operations, work, uses } in &mut self.steps {
            let (inputs, ended) =
                uses.get_or_insert_with(|| (streams::Inputs::of(operations), setting.graph.ended_by(*nodes)));
            let launch = |context: &mut Context| match work {
                Work::Left(it) => it.run(setting.tuner, operations, context, fallback, !nodes.meets(reported)),
                Work::Claimed { kernel, anchor, rules, fallbacks } => {
                    let (left, anchor, reported) = (*nodes, *anchor, Set::default());
                    let mut run =
                        Running { setting, context, left, operations, anchor, reported, rules, fallbacks, fallback };
                    if kernel(&mut run).is_none() {
                        run.apart(run.left);
                    }
                }
            };
            if !context::passes_on_an_error(operations, context) {
                streams::in_order(operations, inputs, context, launch);
            }
            // Burn itself would hold these until the whole block has run.
            ended.iter().for_each(|it| context::free(context, &setting.graph[*it].ir));
        }
    }
}

/// What a kernel is given when it runs.
pub struct Running<'a> {
    pub setting: Setting<'a>,
    pub context: &'a mut Context,
    /// The rule's nodes that have not run yet.
    pub left: Set,
    /// The operations of all the rule's nodes.
    pub operations: &'a [OperationIr],
    anchor: usize,
    reported: Set,
    rules: &'static [Rule],
    fallbacks: &'a mut HashMap<Set, Schedule>,
    fallback: Fallback<'a>,
}

impl Running<'_> {
    /// The one fallback. It runs these nodes now, as though the rule had not claimed them.
    pub fn apart(&mut self, nodes: Set) {
        let (nodes, setting, rules) = (nodes & self.left, self.setting, self.rules);
        self.left = self.left - nodes;
        if !nodes.is_empty() {
            let schedule = self.fallbacks.entry(nodes).or_insert_with(|| Schedule::new(setting, nodes, rules));
            schedule.run(setting, self.context, self.fallback, self.reported);
        }
    }

    /// Notes that the report already has the reason, if the anchor ends up on Burn's kernel.
    pub fn anchor_is_reported(&mut self) {
        self.reported = Set::of(self.anchor);
    }

    pub fn tensor(&self, value: Value) -> Option<CubeTensor> {
        context::peek(self.context, &self.setting.graph[value].ir)
    }

    /// The tensor, if its strides tell where each of its values lies.
    pub fn strided(&self, value: Value) -> Option<CubeTensor> {
        self.tensor(value).filter(|it| !it.meta.is_tiled() && it.qparams.is_none())
    }

    pub fn memory(&self, value: Value) -> Option<&Handle> {
        context::handle(self.context, value).map(|it| &it.handle)
    }

    /// An input of the nodes that have not run, which has this memory and type.
    pub fn holder(&self, memory: &Handle, dtype: DType) -> Option<Value> {
        let holds = |it: &CubeFusionHandle| it.dtype == dtype && is_same_memory(&it.handle, memory);
        let mut inputs = self.setting.graph.each(self.left).flat_map(|it| it.inputs.iter().copied());
        inputs.find(|it| context::handle(self.context, *it).is_some_and(holds))
    }

    pub fn shape(&self, value: Value) -> &[usize] {
        context::shape(self.context, &self.setting.graph[value].ir)
    }

    pub fn scalar(&self, scalar: ScalarIr) -> Option<f64> {
        context::scalar(self.context, scalar)
    }

    /// [Registers](context::register) the kernel's results.
    pub fn give(&mut self, results: impl IntoIterator<Item = (Value, CubeTensor)>) -> Option<()> {
        let graph = self.setting.graph;
        context::register(self.context, results.into_iter().map(|(value, tensor)| (&graph[value].ir, tensor)))
    }
}
