//! Formulas over the rows of Burn's tensors.

use burn::backend::DType;
use burn_cubecl::tensor::CubeTensor;

use super::rows::{Axes, Task};
use super::{checked_element, dense_tensor};
use crate::Reason;
use crate::kernels::formula::{Access, Binary, Node, Port, RowProgram};
use crate::tile::{Axis, Combiner, Element, RowReduction};
use crate::tune::Tuner;

/// Which elements of a tensor's last dimension are a row's terms.
#[derive(Clone, Copy)]
pub struct Columns {
    pub first: usize,
    pub step: usize,
}

impl Columns {
    pub const ALL: Self = Self { first: 0, step: 1 };
}

/// A [`RowProgram`] that is being put together. No extent is 0.
pub struct RowFormula {
    pub program: RowProgram,
    /// The extents of the rows, and then the number of terms.
    shape: Vec<usize>,
    results: Vec<(Vec<usize>, DType)>,
}

impl RowFormula {
    pub fn new(rows: &[usize], terms: usize) -> Self {
        Self { program: RowProgram::default(), shape: [rows, &[terms]].concat(), results: Vec::new() }
    }

    pub fn terms(&self) -> usize {
        self.shape[self.shape.len() - 1]
    }

    /// Of a tensor of a type that tile kernels take, whose other dimensions broadcast to the rows.
    pub fn read(&mut self, tensor: &CubeTensor, columns: Columns) -> usize {
        let dimensions = tensor.meta.shape().iter().zip(tensor.meta.strides().iter());
        let mut strides: Vec<usize> =
            dimensions.map(|(&extent, &stride)| if extent == 1 { 0 } else { stride }).collect();
        let stride = strides.pop().expect("a tensor has a dimension");
        let free = Axis::new(self.shape.iter().copied().zip(strides));
        self.read_at(tensor, free, columns.first * stride, columns.step * stride)
    }

    /// The same by offsets, which the caller keeps within the tensor.
    pub fn read_at(&mut self, tensor: &CubeTensor, free: Axis, start: usize, step: usize) -> usize {
        let port = Port { element: checked_element(tensor), free, k: Axis::new([(self.terms(), step)]) };
        let RowProgram { inputs, reads, formula, .. } = &mut self.program;
        let is_bound = |it: &(Port, _)| it.0 == port && super::is_same_memory(&it.1, &tensor.handle);
        let port = inputs.iter().position(is_bound).unwrap_or_else(|| {
            inputs.push((port, tensor.handle.clone()));
            inputs.len() - 1
        });
        let nth = reads.iter().position(|it| *it == Access { port, start }).unwrap_or_else(|| {
            reads.push(Access { port, start });
            reads.len() - 1
        });
        formula.push(Node::Read(nth))
    }

    /// Adds a dense result whose rows have `length` cells. Each of `parts` is a node with the columns that it fills, all
    /// with one step, and together they fill the row. A step of 0 is for a node that is the same for all terms.
    pub fn write(&mut self, length: usize, dtype: DType, parts: &[(usize, Columns)]) -> Result<(), Reason> {
        let (rows, port) = (&self.shape[..self.shape.len() - 1], self.results.len());
        let (free, k) = (Axis::new([(rows.iter().product(), length)]), Axis::new([(self.terms(), parts[0].1.step)]));
        self.program.outputs.push(Port { element: super::element(dtype, dtype)?, free, k });
        self.program.writes.extend(parts.iter().map(|(node, it)| (Access { port, start: it.first }, *node)));
        self.results.push(([rows, &[length]].concat(), dtype));
        Ok(())
    }

    /// The pair `[x, y]`, turned by an angle.
    pub fn turned(&mut self, [x, y]: [usize; 2], [cos, sin]: [usize; 2]) -> [usize; 2] {
        let formula = &mut self.program.formula;
        [(x, Binary::Sub, y), (y, Binary::Add, x)].map(|(own, sign, other)| {
            let [along, across] = [(own, cos), (other, sin)].map(|(lhs, rhs)| formula.binary(Binary::Mul, lhs, rhs));
            formula.binary(sign, along, across)
        })
    }

    /// Whether one launch can bind all its tensors, and take their types.
    pub fn fits(&self, tuner: &Tuner) -> bool {
        let (program, element) = (&self.program, self.program.element());
        let mut ports = program.inputs.iter().map(|it| &it.0).chain(&program.outputs);
        // Scalars take a binding too.
        program.bindings() < tuner.client.properties().hardware.max_bindings as usize
            && ports.all(|it| [Element::F32, element].contains(&it.element))
            && self.results.iter().all(|(shape, dtype)| {
                shape.iter().fold(dtype.size(), |all, it| all.saturating_mul(*it)) <= tuner.hardware.max_buffer_bytes
            })
    }

    /// Its results, of which there is one at least, on the device of `like`.
    pub fn run(&self, tuner: &Tuner, name: &'static str, like: &CubeTensor) -> Result<Vec<CubeTensor>, Reason> {
        let (program, axes) = (&self.program, Axes::tokens(&self.shape));
        let combiner = program.reduced.map_or(Combiner::Sums(0), |it| it.0);
        let mut reduction = RowReduction::new(combiner, program.element(), axes.dense(), true);
        let cells: Vec<usize> = self.results.iter().map(|it| it.0.iter().product()).collect();
        let read = program.inputs.iter().map(|(port, buffer)| buffer.size_in_used() as usize / port.element.bytes());
        reduction.index_range = read.chain(cells.iter().copied()).fold(reduction.index_range, usize::max);
        reduction.width = program.width(reduction.width);

        let last = cells.len() - 1;
        let task = Task::sweeping_as(tuner, name, reduction, &[])
            .with_result([1, cells[last]], program.outputs[last].element)
            .with_inputs(program.inputs.iter().map(|it| &it.1));
        let (_, buffers) = task.run(&|launch, result| {
            let others =
                program.outputs[..last].iter().zip(&cells).map(|(port, cells)| tuner.rows(1, *cells, port.element));
            let buffers: Vec<_> = others.chain([result.clone()]).map(|it| it.buffer).collect();
            program.run(launch, &buffers).map(|()| buffers)
        })?;
        let tensor =
            |((shape, dtype), buffer): (&(Vec<usize>, DType), _)| dense_tensor(like, shape.clone(), buffer, *dtype);
        Ok(self.results.iter().zip(buffers).map(tensor).collect())
    }
}
