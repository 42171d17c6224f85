//! What a rule has lowered its nodes to, found again by their sizes, strides and scalars.

use burn::backend::DType;
use burn_ir::ScalarIr;
use burn_std::Slice;

use super::context::{handle, range};
use super::graph::{Graph, ONE, Op, Operand, Set, Value};
use super::schedule::Running;
use crate::tile::is_same_memory;

/// One block serves every layer whose operations are alike, as those of the queries and the keys are.
const MOST_KEPT: usize = 8;
/// No kernel tells wider alignments than this many bytes apart.
const ALIGNMENT: u64 = 16;

/// A `T` holds no tensor's memory, since that would keep it from being freed or overwritten.
pub struct Bound<T> {
    dependencies: Option<Dependencies>,
    key: Vec<u64>,
    /// The oldest is first.
    kept: Vec<(Vec<u64>, Option<T>)>,
}

/// All that a lowering may look at which the graph does not fix, but for the addresses of its tensors.
struct Dependencies {
    leaves: Vec<Value>,
    /// By the ids that the queue gives them.
    extents: Vec<usize>,
    scalars: Vec<ScalarIr>,
    ranges: Vec<Slice>,
}

impl<T> Bound<T> {
    pub fn new() -> Self {
        Self { dependencies: None, key: Vec::new(), kept: Vec::new() }
    }

    /// Where the lowering of these `nodes`, which are always the same, is kept. There is no such place unless strides tell
    /// where each value of their inputs lies.
    pub fn place(&mut self, run: &Running<'_>, nodes: Set) -> Option<&mut Option<T>> {
        self.key.clear();
        let dependencies = self.dependencies.get_or_insert_with(|| Dependencies::of(run.setting.graph, nodes));
        dependencies.describe(run, &mut self.key)?;
        let nth = self.kept.iter().rposition(|it| it.0 == self.key).unwrap_or_else(|| {
            if self.kept.len() == MOST_KEPT {
                self.kept.remove(0);
            }
            self.kept.push((self.key.clone(), None));
            self.kept.len() - 1
        });
        Some(&mut self.kept[nth].1)
    }
}

impl Dependencies {
    fn of(graph: &Graph, nodes: Set) -> Self {
        let (mut extents, mut scalars, mut ranges) = (Vec::new(), Vec::new(), Vec::new());
        for node in graph.each(nodes) {
            let tensors = node.inputs.iter().chain(&node.outputs);
            extents.extend(tensors.flat_map(|it| graph.shape(*it).iter().copied()).filter(|it| *it != ONE));
            match &node.op {
                Op::Slice(own) => ranges.extend_from_slice(own),
                Op::ElementWise(_, operands) => scalars.extend(
                    operands.iter().filter_map(|it| if let Operand::Scalar(it) = it { Some(*it) } else { None }),
                ),
                _ => {}
            }
        }
        extents.sort_unstable();
        extents.dedup();
        Self { leaves: graph.leaves(nodes), extents, scalars, ranges }
    }

    fn describe(&self, run: &Running<'_>, key: &mut Vec<u64>) -> Option<()> {
        let mut earlier = Vec::with_capacity(self.leaves.len());
        for leaf in &self.leaves {
            let leaf = handle(run.context, *leaf)?;
            (leaf.tiles.is_none() && leaf.qparams.is_none() && !matches!(leaf.dtype, DType::QFloat(_))).then_some(())?;
            earlier.push(&leaf.handle);
            let twin = earlier.iter().position(|it| is_same_memory(it, &leaf.handle))?;
            let alignment = (leaf.handle.offset_start.unwrap_or(0) | ALIGNMENT).trailing_zeros();
            key.extend_from_slice(&[twin as u64, alignment.into(), leaf.handle.size_in_used()]);
            key.extend(leaf.strides.iter().map(|it| *it as u64));
        }
        for id in &self.extents {
            key.push(*run.context.shapes_relative2global.get(id)? as u64);
        }
        for scalar in &self.scalars {
            key.push(run.scalar(*scalar)?.to_bits());
        }
        for slice in &self.ranges {
            let Slice { start, end, step } = range(run.context, slice);
            // A slice that steps backwards starts at its end.
            key.extend_from_slice(&[start as u64, end.unwrap_or(isize::MAX) as u64, step as u64]);
        }
        Some(())
    }
}
