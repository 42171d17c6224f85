//! What a rule sees of the graph, and how it claims nodes.

use burn_cubecl::CubeDevice;

use super::graph::{Graph, Node, Op, Set, Value};

/// One rule's attempt at one node.
pub struct Match<'g> {
    pub graph: &'g Graph,
    pub device: &'g CubeDevice,
    pub anchor: &'g Node,
    /// The nodes that no rule has claimed yet.
    pub free: Set,
    /// The nodes that the rule's kernel runs, which begin as the anchor alone.
    pub own: Set,
    /// Whether operations that are yet to come could change the outcome.
    pub waits: bool,
    claims: &'g [Set],
}

impl<'g> Match<'g> {
    pub fn new(graph: &'g Graph, device: &'g CubeDevice, anchor: usize, free: Set, claims: &'g [Set]) -> Self {
        Self { graph, device, anchor: &graph.nodes[anchor], free, own: Set::of(anchor), waits: false, claims }
    }

    /// The free nodes after the anchor, but for drops.
    pub fn later(&self) -> impl Iterator<Item = &'g Node> + use<'g> {
        let anchor = self.anchor.position;
        self.graph.each(self.free).filter(move |it| it.position > anchor && !matches!(it.op, Op::Drop))
    }

    /// The free node that makes `value`.
    pub fn maker(&self, value: Value) -> Option<&'g Node> {
        self.graph.maker(value, self.free)
    }

    /// The free node that reads `value`, if no other ever can.
    pub fn sole_reader(&self, value: Value) -> Option<&'g Node> {
        let reader = (self.graph[value].readers & self.free).first()?;
        self.graph.is_private(value, Set::of(reader)).then(|| &self.graph.nodes[reader])
    }

    /// Whether `node` reads one of the results of the own nodes.
    pub fn is_linked(&self, node: &Node) -> bool {
        self.graph.reads(node, self.own)
    }

    /// Whether one launch can run these nodes. It cannot if some other launch has to run in their midst.
    pub fn can_run(&self, nodes: Set) -> bool {
        let before = self.graph.each(nodes).fold(Set::default(), |all, it| all | it.ancestors) - nodes;
        let mut after = nodes;
        loop {
            let following = self.graph.those(self.graph.all(), |it| it.ancestors.meets(after));
            let with_claims = self.claims.iter().filter(|it| it.meets(following)).fold(following, |all, it| all | *it);
            if (with_claims - after).is_empty() {
                return !after.meets(before);
            }
            after |= with_claims;
        }
    }

    /// Adds `node` to the own ones, and tells whether it could.
    pub fn take(&mut self, node: &Node) -> bool {
        let can = self.can_run(self.own | Set::of(node.position));
        self.own |= Set::from_iter(can.then_some(node.position));
        can
    }

    /// Takes, from the last back, each node that feeds the own ones and that `admits` lets in. It is told the own nodes.
    pub fn take_feeders(&mut self, admits: impl Fn(&Node, Set) -> bool) {
        for node in self.graph.each(self.free - self.own).rev().filter(|it| it.suits_formula()) {
            if self.graph[node.result()].readers.meets(self.own) && admits(node, self.own) {
                self.take(node);
            }
        }
    }

    /// The effort of the operations from the last own node up to `position`.
    pub fn effort_until(&self, position: usize) -> usize {
        self.graph.nodes.iter().take(position).skip(self.own.end()).map(|it| it.effort).sum()
    }

    /// Asks for more operations while one of the own results can still be read, until those that came since have taken
    /// more effort than `patience`. Waiting has a price: Burn converts all that waits again after each block.
    pub fn wait(&mut self, patience: usize) {
        let is_alive = self.graph.each(self.own).flat_map(|it| &it.outputs).any(|it| self.graph[*it].end.is_none());
        self.waits |= is_alive && self.effort_until(Set::CAPACITY) <= patience;
    }
}
