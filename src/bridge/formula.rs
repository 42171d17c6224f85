//! Formulas over the rows of Burn's tensors.

use std::cmp::Reverse;

use burn::backend::DType;
use burn_cubecl::CubeDevice;
use burn_cubecl::tensor::CubeTensor;
use burn_std::Metadata;
use burn_std::tensor::contiguous_strides;
use cubecl::server::Handle;

use super::layout::broadcast_strides;
use super::rows::{Axes, Task};
use super::{checked_element, flag_type};
use crate::Reason;
use crate::kernels::dropout::Dropout;
use crate::kernels::formula::{Access, Formula, Node, Port, Read, RowProgram};
use crate::tile::{Axis, Combiner, Element, Projection, ReductionLaunch, RowReduction, Rows, is_same_memory};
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

/// A [`RowProgram`] that is being put together. No extent is 0, and its tensors are of types that tile kernels take.
pub struct RowFormula {
    pub program: RowProgram,
    axes: Axes,
    /// Where the cells of a result for each term lie.
    layout: Projection,
    /// Whether lines run along the terms, or across the rows.
    along_k: bool,
    results: Vec<(Metadata, DType)>,
}

impl RowFormula {
    /// Over the last dimension.
    pub fn new(rows: &[usize], terms: usize) -> Self {
        let shape = [rows, &[terms]].concat();
        Self::over(&shape, &contiguous_strides(&shape), |dim| dim == rows.len())
    }

    /// Over any dimensions, for results with these `strides`, which leave no gaps.
    pub fn over(shape: &[usize], strides: &[usize], is_reduced: impl Fn(usize) -> bool) -> Self {
        let mut axes = Axes::new(shape, (0..shape.len()).filter(|dim| is_reduced(*dim)));
        axes.reduced.sort_by_key(|&dim| Reverse(strides[dim]));
        let layout = axes.project(strides);
        let along_k = layout.runs_along_k() || axes.reduced == [shape.len() - 1];
        Self { program: RowProgram::default(), layout, along_k, axes, results: Vec::new() }
    }

    /// For a caller that gives each tensor's axes itself. The kernel walks through memory as `layout` does.
    pub fn along(formula: Formula, [free, k]: [Axis; 2]) -> Self {
        let (axes, layout) = (Axes::tokens(&[free.extent(), k.extent()]), Projection::new(Axis::default(), free, k));
        let program = RowProgram { formula, ..RowProgram::default() };
        Self { program, along_k: layout.runs_along_k(), layout, axes, results: Vec::new() }
    }

    pub fn terms(&self) -> usize {
        self.layout.k.extent()
    }

    pub fn rows(&self) -> usize {
        self.layout.free.extent()
    }

    /// Of a tensor whose other dimensions broadcast to the rows, where the terms lie along the last.
    pub fn read(&mut self, tensor: &CubeTensor, columns: Columns) -> usize {
        let mut strides = broadcast_strides(tensor);
        let last = strides.last_mut().expect("a tensor has a dimension");
        let start = columns.first * std::mem::replace(last, columns.step * *last);
        self.read_strided(tensor, &strides, start)
    }

    /// With a stride for each dimension, which the caller keeps within the tensor.
    pub fn read_strided(&mut self, tensor: &CubeTensor, strides: &[usize], start: usize) -> usize {
        let Projection { free, k, .. } = self.axes.project(strides);
        self.read_along(tensor, [free, k], start)
    }

    /// The same with an axis for the rows and one for the terms.
    pub fn read_along(&mut self, tensor: &CubeTensor, [free, k]: [Axis; 2], start: usize) -> usize {
        let (flag, RowProgram { inputs, buffers, .. }) = (flag_type(tensor.dtype), &mut self.program);
        let port = Port { element: flag.map_or_else(|| checked_element(tensor), |_| Element::F32), flag, free, k };
        let is_bound = |(other, buffer): (&Port, &_)| *other == port && is_same_memory(buffer, &tensor.handle);
        let port = inputs.iter().zip(&*buffers).position(is_bound).unwrap_or_else(|| {
            inputs.push(port);
            buffers.push(tensor.handle.clone());
            inputs.len() - 1
        });
        self.push(Read::Memory(Access { port, start }))
    }

    /// What `dropout` multiplies each term by, where the terms lie along the last dimension.
    pub fn dropout(&mut self, dropout: Dropout) -> usize {
        self.program.dropout = Some(dropout);
        self.push(Read::Dropout)
    }

    fn push(&mut self, read: Read) -> usize {
        let RowProgram { reads, formula, .. } = &mut self.program;
        let nth = reads.iter().position(|it| *it == read).unwrap_or_else(|| {
            reads.push(read);
            reads.len() - 1
        });
        formula.push(Node::Read(nth))
    }

    /// Adds a dense result whose rows have `length` cells, where the terms lie along the last dimension. Each of `parts`
    /// is a node with the columns that it fills, all with one step, and together they fill the row.
    pub fn write(&mut self, length: usize, dtype: DType, parts: &[(usize, Columns)]) -> Result<(), Reason> {
        let shape = [&self.axes.shape[..self.axes.kept.len()], &[length]].concat();
        let axes = [Axis::new([(self.rows(), length)]), Axis::new([(self.terms(), parts[0].1.step)])];
        self.add_result((dense(&shape), dtype), axes, parts.iter().map(|(node, it)| (it.first, *node)))
    }

    /// Adds a result with a cell for each term. `metadata` names the memory that the formula's strides describe.
    pub fn write_terms(&mut self, node: usize, metadata: Metadata, dtype: DType) -> Result<(), Reason> {
        self.add_result((metadata, dtype), [self.layout.free.clone(), self.layout.k.clone()], [(0, node)])
    }

    /// Adds a dense result that holds all rows' values of the first node, then of the next. None varies within a row.
    pub fn write_rows(&mut self, nodes: &[usize], shape: &[usize], dtype: DType) -> Result<(), Reason> {
        let (rows, everywhere) = (self.rows(), Axis::new([(self.terms(), 0)]));
        let parts = nodes.iter().enumerate().map(|(nth, node)| (nth * rows, *node));
        self.add_result((dense(shape), dtype), [Axis::new([(rows, 1)]), everywhere], parts)
    }

    /// Each of `parts` is where a node's cells start in the result, with that node.
    pub fn add_result(
        &mut self,
        result @ (_, dtype): (Metadata, DType),
        [free, k]: [Axis; 2],
        parts: impl IntoIterator<Item = (usize, usize)>,
    ) -> Result<(), Reason> {
        let port = self.results.len();
        self.program.outputs.push(Port { element: super::element(dtype, dtype)?, flag: None, free, k });
        self.program.writes.extend(parts.into_iter().map(|(start, node)| (Access { port, start }, node)));
        self.results.push(result);
        Ok(())
    }

    /// Whether the device can bind its tensors, and one kernel take their types.
    pub fn fits(&self, tuner: &Tuner) -> bool {
        let (program, element) = (&self.program, self.program.element());
        let mut ports = program.inputs.iter().chain(&program.outputs);
        let flags = || program.inputs.iter().filter_map(|it| it.flag);
        program.fits(tuner.hardware.max_bindings)
            && flags().zip(flags().skip(1)).all(|(a, b)| a == b)
            && ports.all(|it| [Element::F32, element].contains(&it.element))
            && self.results.iter().all(|(metadata, dtype)| {
                let bytes = metadata.shape().iter().fold(dtype.size(), |all, it| all.saturating_mul(*it));
                bytes <= tuner.hardware.max_buffer_bytes
            })
    }

    /// Its results, of which there is one at least, on the device of `like`.
    pub fn run(&self, tuner: &Tuner, name: &'static str, like: &CubeTensor) -> Result<Vec<CubeTensor>, Reason> {
        self.run_on(tuner, name, &like.device)
    }

    pub fn run_on(&self, tuner: &Tuner, name: &'static str, device: &CubeDevice) -> Result<Vec<CubeTensor>, Reason> {
        self.run_into(tuner, name, device, None)
    }

    /// A `target` is the memory of the last result, of which the formula writes a part. There is another result before it.
    pub fn run_into(
        &self,
        tuner: &Tuner,
        name: &'static str,
        device: &CubeDevice,
        target: Option<&Handle>,
    ) -> Result<Vec<CubeTensor>, Reason> {
        let (program, layout, along_k) = (&self.program, self.layout.clone(), self.along_k);
        let combiner = program.reduced.as_ref().map_or(Combiner::Sums(0), |it| it.0);
        let mut reduction = RowReduction::new(combiner, program.element(), layout, along_k);
        let mut cells: Vec<usize> = self.results.iter().map(|it| it.0.num_elements()).collect();
        let new = cells.len() - target.iter().len();
        target.iter().for_each(|it| cells[new] = it.size_in_used() as usize / program.outputs[new].bytes());
        reduction.index_range =
            cells.iter().copied().fold(reduction.index_range.max(program.index_range(&[])), usize::max);
        reduction.width = program.width(along_k, reduction.width);

        let task = match program.sweeps() {
            true => Task::sweeping_as(tuner, name, reduction, &[]),
            false => Task::reducing(tuner, name, reduction, &[]).merged_in_order(),
        };
        // The tuner compares plans by one result.
        let main = program.outputs[..new].iter().rposition(Port::varies_along_k).unwrap_or(0);
        let inputs = program.buffers.iter().chain(program.dropout.iter().map(|it| &it.seed)).chain(target);
        let task = task.with_result([1, cells[main]], program.outputs[main].element).with_inputs(inputs);
        let fill = |launch: &ReductionLaunch<'_>, result: &Rows, target: Option<&Handle>| {
            let allocate = |(nth, port): (usize, &Port)| match target {
                Some(target) if nth == new => target.clone(),
                _ if nth == main => result.buffer.clone(),
                _ => tuner.rows(1, cells[nth], port.element).buffer,
            };
            let buffers: Vec<_> = program.outputs.iter().enumerate().map(allocate).collect();
            program.run(launch, &buffers).map(|()| buffers)
        };
        // A plan that is only being timed leaves the target alone.
        let buffers = task.run_as(&|launch, result| fill(launch, result, None).map(drop), None, |attempt| {
            let buffers = fill(&task.launch(attempt.plan)?, &task.new_result(), target)?;
            attempt.wrote([&buffers[main]]).map(|()| buffers)
        })?;
        Ok(self.tensors(tuner, device, buffers))
    }

    /// Its results, over these buffers.
    pub fn tensors(&self, tuner: &Tuner, device: &CubeDevice, buffers: Vec<Handle>) -> Vec<CubeTensor> {
        let tensor = |((metadata, dtype), buffer): (&(Metadata, DType), _)| {
            CubeTensor::new(tuner.client.clone(), buffer, metadata.clone(), device.clone(), *dtype)
        };
        self.results.iter().zip(buffers).map(tensor).collect()
    }
}

fn dense(shape: &[usize]) -> Metadata {
    Metadata::new(shape.to_vec(), contiguous_strides(shape))
}
