//! Turns element-wise nodes, and the views between them, into a formula that a kernel compiles in.

use burn_cubecl::tensor::CubeTensor;
use burn_std::tensor::contiguous_strides;

use super::context::range;
use super::graph::{Function, Node, Op, Operand, Set, Value};
use super::schedule::Running;
use crate::bridge::cells::{Cells, broadcast};
use crate::bridge::formula::RowFormula;
use crate::bridge::layout::broadcast_strides;
use crate::bridge::{dtype, element};
use crate::kernels::formula::{self, Binary, Formula, Unary, rounded};
use crate::kernels::reduce::Reducer;
use crate::tile::{Axis, Element, is_same_memory};

impl Running<'_> {
    /// The input that a view, a slice or a `cat` takes these cells of its result from, and which cells of it they are.
    pub fn pulled(&self, node: &Node, cells: &Cells) -> Option<(Value, Cells)> {
        let (mut input, out) = (node.inputs[0], self.shape(node.result()));
        let mut strides = broadcast(self.shape(input), self.shape(input).len().max(out.len()));
        let (mut skipped, mut earlier) = (0, 0);
        match &node.op {
            Op::Reshape => return Some((input, cells.clone())),
            Op::Permute(axes) => strides = axes.iter().map(|it| strides[*it]).collect(),
            Op::Slice(ranges) => {
                for ((slice, stride), extent) in ranges.iter().zip(&mut strides).zip(self.shape(input)) {
                    let (taken, step) = range(self.context, slice).to_range_and_step(*extent);
                    skipped += taken.start * *stride;
                    *stride *= usize::try_from(step).ok()?;
                }
            }
            Op::Cat(dim) => {
                let along = cells.along(out, *dim)?;
                let (last, mut end) = (along.start + along.axes.iter().map(|it| it.last_offset()).sum::<usize>(), 0);
                input = *node.inputs.iter().find(|it| {
                    end += self.shape(**it)[*dim];
                    last < end
                })?;
                strides = contiguous_strides(self.shape(input)).to_vec();
                earlier = Some(end - self.shape(input)[*dim]).filter(|it| *it <= along.start)? * strides[*dim];
            }
            _ => {}
        }
        let Cells { axes, start } = cells.under(out, &strides)?;
        Some((input, Cells { axes, start: start + skipped - earlier }))
    }

    /// The same cells of the value that lies behind all views which have not run.
    pub fn behind_views(&self, mut value: Value, mut cells: Cells) -> Option<(Value, Cells)> {
        let is_view = |it: &&Node| it.is_view() || matches!(it.op, Op::Slice(_) | Op::Cat(_));
        while let Some(view) = self.setting.graph.maker(value, self.left).filter(is_view) {
            (value, cells) = self.pulled(view, &cells)?;
        }
        Some((value, cells))
    }

    /// The tensor behind all views which have not run, and where these cells lie in its memory.
    pub fn in_memory(&self, value: Value, cells: Cells) -> Option<(CubeTensor, Cells)> {
        let (value, cells) = self.behind_views(value, cells)?;
        let tensor = self.strided(value)?;
        let cells = cells.under(tensor.meta.shape(), &broadcast_strides(&tensor))?;
        Some((tensor, cells))
    }

    /// For these cells of a product, the cells of each factor's first term and the step to its next term.
    pub fn factors(&self, product: &Node, cells: &Cells) -> Option<[(Cells, usize); 2]> {
        let out = self.shape(product.result());
        let [lhs, rhs] = [0, 1].map(|side| {
            let mut strides = broadcast(self.shape(product.inputs[side]), out.len());
            let step = std::mem::take(&mut strides[out.len() - 1 - side]);
            Some((cells.under(out, &strides)?, step))
        });
        Some([lhs?, rhs?])
    }

    /// Whether some tensor of the nodes that have not run is empty. Such a tensor has no [`Cells`].
    pub fn meets_an_empty_tensor(&self) -> bool {
        let nodes = self.setting.graph.each(self.left);
        nodes.flat_map(|it| it.inputs.iter().chain(&it.outputs)).any(|it| self.shape(*it).contains(&0))
    }
}

/// A formula over rows that holds no memory between its runs.
pub struct Unbound {
    pub rows: RowFormula,
    /// The leaf that each of its inputs reads.
    leaves: Vec<Value>,
}

impl Unbound {
    pub fn new(run: &Running<'_>, mut rows: RowFormula) -> Option<Self> {
        let (buffers, all) = (std::mem::take(&mut rows.program.buffers), run.setting.graph.leaves(run.left));
        let holder =
            |buffer| all.iter().copied().find(|leaf| run.memory(*leaf).is_some_and(|it| is_same_memory(it, buffer)));
        Some(Self { leaves: buffers.iter().map(holder).collect::<Option<_>>()?, rows })
    }

    pub fn with_memory<T>(&mut self, run: &Running<'_>, launch: impl FnOnce(&RowFormula) -> Option<T>) -> Option<T> {
        self.rows.program.buffers = self.leaves.iter().map(|it| run.memory(*it).cloned()).collect::<Option<_>>()?;
        let outcome = launch(&self.rows);
        self.rows.program.buffers.clear();
        outcome
    }
}

pub struct Lowering<'a> {
    run: &'a Running<'a>,
    pub formula: Formula,
    /// The formula's reads in their order, each with its cells in memory.
    pub reads: Vec<(CubeTensor, Cells)>,
    /// The formula is in f32. It rounds after casts, and after these nodes, as their tensors would.
    pub rounding: Set,
    known: Vec<(Value, Option<Cells>, usize)>,
}

impl<'a> Lowering<'a> {
    pub fn new(run: &'a Running<'a>) -> Self {
        Self { run, formula: Formula::default(), reads: Vec::new(), rounding: Set::default(), known: Vec::new() }
    }

    /// Tells that the kernel itself computes these cells of `value`, as `node`. With none, they are the first asked for.
    pub fn define(&mut self, value: Value, cells: Option<Cells>, node: usize) {
        self.known.push((value, cells, node));
    }

    /// The cells that were asked for, of a value that was [defined](Self::define) with none.
    pub fn cells_of(&self, value: Value) -> Option<Cells> {
        self.known.iter().find(|it| it.0 == value)?.1.clone()
    }

    /// The formula's node for these cells of `value`. There is none if they need other cells of a defined value.
    pub fn at(&mut self, value: Value, cells: Cells) -> Option<usize> {
        let (run, graph) = (self.run, self.run.setting.graph);
        let (value, cells) = run.behind_views(value, cells)?;
        if let Some(known) = self.known.iter_mut().find(|it| it.0 == value && it.1.iter().all(|own| *own == cells)) {
            known.1 = Some(cells);
            return Some(known.2);
        }
        let Some(maker) = graph.maker(value, run.left) else { return self.read(value, cells) };
        let mut node = match &maker.op {
            Op::ElementWise(function, operands) => self.apply(maker, *function, operands, &cells)?,
            Op::Product if run.shape(maker.inputs[0]).ends_with(&[2]) => {
                let [(lhs, across), (rhs, down)] = run.factors(maker, &cells)?;
                self.sum_of_two(|this, k| {
                    let lhs = this.at(maker.inputs[0], lhs.clone().moved_by(k * across))?;
                    let rhs = this.at(maker.inputs[1], rhs.clone().moved_by(k * down))?;
                    Some(this.formula.binary(Binary::Mul, lhs, rhs))
                })?
            }
            Op::Reduce(Reducer::Sum, dims) if dims.len() == 1 && run.shape(maker.inputs[0])[dims[0]..] == [2] => {
                let first = cells.under(run.shape(value), &contiguous_strides(run.shape(maker.inputs[0])))?;
                self.sum_of_two(|this, k| this.at(maker.inputs[0], first.clone().moved_by(k)))?
            }
            _ => return None,
        };
        if maker.function() == Some(Function::Same) || self.rounding.has(maker.position) {
            node = self.round(node, value);
        }
        self.define(value, Some(cells), node);
        Some(node)
    }

    /// What a tensor of the type of `like` would hold of `node`.
    pub fn round(&mut self, node: usize, like: Value) -> usize {
        match self.element(like).filter(|it| *it != Element::F32) {
            Some(half) => self.formula.unary(Unary::Round(half), node),
            None => node,
        }
    }

    /// The same as [`at`](Self::at), for a value that is stored, which rounds it anyway.
    pub fn stored(&mut self, value: Value, cells: Cells) -> Option<usize> {
        let node = self.at(value, cells)?;
        Some(match self.formula.node(node) {
            formula::Node::Unary(Unary::Round(element), of)
                if dtype(element) == self.run.setting.graph.dtype(value) =>
            {
                of
            }
            _ => node,
        })
    }

    /// The formula with its reads, for a kernel that walks through memory along these two axes.
    pub fn over_rows(self, walked: [Axis; 2]) -> Option<RowFormula> {
        let mut rows = RowFormula::along(self.formula, walked);
        for (tensor, Cells { axes, start }) in self.reads {
            rows.read_along(&tensor, axes.try_into().ok()?, start);
        }
        Some(rows)
    }

    fn element(&self, value: Value) -> Option<Element> {
        let dtype = self.run.setting.graph.dtype(value);
        element(dtype, dtype).ok()
    }

    fn sum_of_two(&mut self, term: impl Fn(&mut Self, usize) -> Option<usize>) -> Option<usize> {
        let (first, second) = (term(self, 0)?, term(self, 1)?);
        Some(self.formula.binary(Binary::Add, first, second))
    }

    fn read(&mut self, value: Value, cells: Cells) -> Option<usize> {
        let (tensor, cells) = self.run.in_memory(value, cells)?;
        let is_same = |it: &(CubeTensor, Cells)| {
            is_same_memory(&it.0.handle, &tensor.handle) && it.0.dtype == tensor.dtype && it.1 == cells
        };
        let nth = self.reads.iter().position(is_same).unwrap_or_else(|| {
            self.reads.push((tensor, cells));
            self.reads.len() - 1
        });
        Some(self.formula.push(formula::Node::Read(nth)))
    }

    fn apply(&mut self, maker: &Node, function: Function, operands: &[Operand], cells: &Cells) -> Option<usize> {
        use Unary::{Ceil, Floor, IsInf, Nearest, Trunc};
        use formula::Node::{Binary as Pair, Select, Total};
        let (run, out) = (self.run, self.run.shape(maker.result()));
        // A function that jumps has to see what its operands' tensors would hold.
        let jumps = matches!(function, Function::Binary(Binary::Less | Binary::LessOrEqual | Binary::Equal))
            || matches!(function, Function::Unary(IsInf | Floor | Ceil | Trunc | Nearest));
        // Arithmetic keeps all of a scalar's digits, so that a small epsilon is not lost beside f16.
        let is_stored = jumps || !matches!(function, Function::Binary(_));
        let stored = maker.outputs.iter().chain(&maker.inputs).find_map(|it| self.element(*it)).filter(|_| is_stored);
        let lower = |operand: &Operand| match *operand {
            Operand::Constant(number) => Some(self.formula.scalar(number)),
            Operand::Scalar(it) => Some(self.formula.scalar(rounded(run.scalar(it)?, stored.unwrap_or(Element::F32)))),
            Operand::Tensor(it) => {
                let shape = run.shape(it);
                let own = if shape == out { cells.clone() } else { cells.under(out, &broadcast(shape, out.len()))? };
                self.at(it, own).map(|node| if jumps { self.round(node, it) } else { node })
            }
        };
        let nodes: Vec<usize> = operands.iter().map(lower).collect::<Option<_>>()?;
        let formula = &mut self.formula;
        Some(match (function, &nodes[..]) {
            (Function::Unary(function), &[x]) => formula.unary(function, x),
            (Function::Binary(function), &[lhs, rhs]) => match (function, formula.node(lhs), formula.node(rhs)) {
                // Burn's GELU ends in a product that is halved, and that would overflow first.
                (Binary::Div, Pair(Binary::Mul, a, b), _) if formula.number(rhs) == Some(2.0) => {
                    let half = formula.binary(Binary::Div, b, rhs);
                    formula.binary(Binary::Mul, a, half)
                }
                // A mean is taken off in its two parts, which keeps the digits that a large common offset would take.
                (Binary::Sub, _, Pair(Binary::Add, a, b)) if formula.node(b) == Total(3) => {
                    [a, b].into_iter().fold(lhs, |rest, part| formula.binary(Binary::Sub, rest, part))
                }
                _ => formula.binary(function, lhs, rhs),
            },
            (Function::Select, &[condition, if_true, if_false]) => formula.push(Select(condition, if_true, if_false)),
            (Function::Clamp, &[x, low, high]) => {
                let is_low = formula.binary(Binary::Less, x, low);
                let raised = formula.push(Select(is_low, low, x));
                let is_high = formula.binary(Binary::Less, high, raised);
                formula.push(Select(is_high, high, raised))
            }
            _ => nodes[0],
        })
    }
}
