use cubecl::prelude::*;
use cubecl::server::Handle;

use super::forward::Blueprint;
use super::matrices::{HeldWidth, MatricesLaunch, Plain, line_width, matrices, places};
use super::results::{Layout, UnpaddingLaunch, to_heads};
use super::{Attention, AttentionFamily, Extents, Heads, Pass, backward, forward, merge, result_strides};
use crate::tile::{
    Accumulator, Arena, Chain, Cut, Element, Executor, FactorsLaunch, Launcher, Load, Operand, OutputLaunch, Partials,
    Partitioning, Plan, Producer, Projection, Refusal, Rows, Sink, SinkArg, Split, StreamWidth, Streamed, launch,
    merge_sharers,
};

/// What both backward passes start from.
pub struct Upstream {
    gradient: Heads,
    terms: Rows,
}

/// An f32 tensor for the gradient of a bias, with the strides that give it a cell for each score.
pub struct BiasGradient {
    pub cells: Heads,
    /// Whether several scores have one cell.
    pub is_shared: bool,
}

impl Upstream {
    /// `statistics` are those that the forward pass left beside `output`.
    pub fn new(
        executor: &Executor,
        problem: &Attention,
        [output, statistics]: [&Heads; 2],
        gradient: Heads,
    ) -> Result<Self, Refusal> {
        let (extents, space) = (&problem.extents, problem.extents.space(Pass::Forward));
        let terms = executor.rows(space.batch * space.m, 4, Element::F32);
        let address = executor.hardware.address_type(terms.len().max(output.len()).max(gradient.len()))?;
        let both = [output, &gradient].map(|it| (it, extents.by_query(it.strides, space.n)));
        let width = line_width(&both, executor.hardware.line(problem.element));
        let [output, upstream] = both.each_ref().map(|it| matrices(it, width, &Arena::default()));
        if space.cells() > 0 {
            let on = executor.flat(space.batch * space.m);
            // SAFETY: each buffer has a row for each of these, and the kernel stops at the last.
            unsafe {
                use backward::attention_row_terms;
                launch!(
                    on,
                    attention_row_terms(
                        address,
                        terms.argument(),
                        statistics.argument(),
                        output,
                        upstream,
                        problem.sequences(&Arena::default()),
                        space.batch,
                        space.m,
                        extents.group,
                        space.n / width
                    )
                );
            }
        }
        Ok(Self { gradient, terms })
    }

    /// It carries any error of the tensors that it was made from.
    pub fn buffer(&self) -> &Handle {
        &self.terms.buffer
    }
}

impl Attention {
    /// The two operands that a pass holds, and the two that it streams. A backward pass needs an `upstream`.
    fn sides<'a>(&'a self, pass: Pass, upstream: Option<&'a Upstream>) -> [Side<'a>; 2] {
        let extents @ Extents { key_size, value_size, .. } = self.extents;
        // The forward pass holds the queries alone.
        let second = upstream.map_or((&self.query, key_size), |it| (&it.gradient, value_size));
        let queries = [(&self.query, key_size), second].map(|(it, size)| (it, extents.by_query(it.strides, size)));
        let keys =
            [(&self.key, key_size), (&self.value, value_size)].map(|(it, size)| (it, extents.by_key(it.strides, size)));
        if pass == Pass::KeyGradients { [keys, queries] } else { [queries, keys] }
    }

    /// Whether these operands take `plan`'s own loader.
    pub fn suits_loader(&self, pass: Pass, upstream: Option<&Upstream>, plan: &Plan) -> bool {
        let [_, streamed] = self.sides(pass, upstream);
        plan.load.copies_lines_of(line_width(&streamed, plan.partitioning.width) * self.element.bytes())
    }
}

type Side<'a> = [(&'a Heads, Projection); 2];

/// One pass of an attention, with a plan that its device can run.
pub struct AttentionLaunch<'a> {
    launcher: Launcher<'a>,
    problem: &'a Attention,
    pass: Pass,
    upstream: Option<&'a Upstream>,
    /// The plan as these operands can take it.
    kernel: Plan,
}

impl<'a> AttentionLaunch<'a> {
    /// A backward pass needs an `upstream`.
    pub fn new(
        executor: &'a Executor,
        problem: &'a Attention,
        (pass, upstream): (Pass, Option<&'a Upstream>),
        plan: Plan,
    ) -> Result<Self, Refusal> {
        let hardware = &executor.hardware;
        plan.check(&problem.signature(pass).space, problem.element, hardware)?;
        AttentionFamily::of(&problem.signature(pass), pass).admits(&plan, hardware)?;
        let load = if problem.suits_loader(pass, upstream, &plan) { plan.load } else { Load::FALLBACK };
        // A cube has all the features of its rows.
        let (p, space) = (plan.partitioning, problem.extents.space(pass));
        let n = Cut { registers: space.n.max(1), ..p.n };
        let launcher = Launcher::new(executor, &space, Plan { partitioning: Partitioning { n, ..p }, ..plan });
        Ok(Self { launcher, problem, pass, upstream, kernel: Plan { load, ..plan } })
    }

    /// `output` lies as [`result_strides`] says, and `statistics` takes two f32 for each of its rows.
    pub fn forward(&self, output: &Rows, statistics: &Rows) -> Result<(), Refusal> {
        let parts =
            self.launcher.executor.rows(self.parts() * self.rows() * usize::from(self.parts() > 1), 2, Element::F32);
        // It also binds its output, its statistics, and the offsets that place the output.
        let arena = self.arena(2 + self.problem.scores.offsets.iter().len())?;
        self.launcher.split(&Forward { launch: self, parts, arena }, (), [output, statistics], None)
    }

    /// The `gradients` are the queries', or the keys' and the values', and lie as [`result_strides`] says.
    pub fn backward(&self, gradients: &[&Rows], bias: Option<&BiasGradient>) -> Result<(), Refusal> {
        let executor = self.launcher.executor;
        bias.iter().try_for_each(|it| executor.fill(&it.cells.buffer, 0))?;
        let (offsets, results) = (self.problem.scores.offsets.iter().len(), gradients.len() + bias.iter().len());
        let arena = self.arena(results + offsets)?;
        // Only this pass's own kernel has the arena, and a merge would run the sink in another.
        let is_merged = self.parts() > 1 || self.bindings(&arena) + results > executor.hardware.max_bindings;
        let layout = if is_merged { self.layout(&Arena::default()) } else { self.layout(&arena) };
        let sink = to_heads(gradients, layout, self.result_width(), &executor.hardware)?;
        Backward { launch: self, bias, arena }.store(sink)
    }

    /// What a pass reads besides queries, keys, values and the upstream gradient.
    fn lesser_inputs(&self) -> impl Iterator<Item = (&Handle, ElemType)> {
        self.problem.scores.inputs().chain(self.upstream.map(|it| (&it.terms.buffer, Element::F32.stored())))
    }

    /// The buffers that a pass reads.
    fn bindings(&self, arena: &Arena) -> usize {
        let pairs = 2 * usize::from(self.launcher.executor.hardware.loads_pairs(self.problem.element, 2));
        3 + self.upstream.iter().len() + pairs + self.lesser_inputs().count() - arena.bindings_saved()
    }

    /// Holds as many of the smallest inputs as leave room for this many `others`.
    fn arena(&self, others: usize) -> Result<Arena, Refusal> {
        let (executor, mut lesser) = (self.launcher.executor, Vec::from_iter(self.lesser_inputs()));
        let excess = (self.bindings(&Arena::default()) + others).saturating_sub(executor.hardware.max_bindings);
        lesser.sort_by_key(|(buffer, _)| buffer.size_in_used());
        lesser.truncate(excess + 1);
        if lesser.len() > 1 { Arena::of(executor, &lesser) } else { Ok(Arena::default()) }
    }

    fn rows(&self) -> usize {
        self.launcher.grid.space.batch * self.launcher.grid.space.m
    }

    fn parts(&self) -> usize {
        self.launcher.grid.merge.parts()
    }

    /// Where the rows of a result lie.
    fn layout(&self, arena: &Arena) -> Layout {
        let Extents { keys, group, queries, .. } = self.problem.extents;
        let (group, queries) = if self.pass == Pass::KeyGradients { (1, keys) } else { (group, queries) };
        let extents = Extents { group, queries, ..self.problem.extents };
        let mut strides = result_strides(extents.query_shape(1));
        let unpadding = self.problem.scores.offsets.as_ref().map(|_| {
            strides[0] = 0;
            UnpaddingLaunch::new(self.problem.sequences(arena), extents.rows(), group, strides[2])
        });
        let bindings = self.problem.scores.offsets.iter().filter(|it| arena.copy(it).is_none()).count();
        Layout { rows: extents.by_query(strides, 1), unpadding, bindings }
    }

    fn result_width(&self) -> usize {
        let Extents { key_size, value_size, .. } = self.problem.extents;
        1 << (self.blueprint().chain.run() | key_size | value_size).trailing_zeros()
    }

    fn blueprint(&self) -> Blueprint {
        let Extents { key_size, value_size, .. } = self.problem.extents;
        let chain = Chain::new(&self.kernel, self.problem.element, &self.launcher.executor.hardware);
        Blueprint { chain, key_size, value_size }
    }

    fn common(&self, address: AddressType) -> Result<Common, Refusal> {
        let (Launcher { executor, grid, .. }, plan, element) = (&self.launcher, &self.kernel, self.problem.element);
        let ([held, streamed], hardware) = (self.problem.sides(self.pass, self.upstream), &executor.hardware);
        let (width, chain) = (line_width(&streamed, plan.partitioning.width), self.blueprint().chain);
        let held_width = line_width(&held, if chain.is_tf32() { 1 } else { chain.run() });
        let [lhs, rhs] = streamed.map(|(tensor, projection)| {
            let operand = Operand::new(tensor.buffer.clone(), element, projection);
            operand.argument_along(false, Chain::stage_cut(operand.projection.free.extent()), plan, width, hardware)
        });
        let tensors = self.problem.tensors().chain(self.upstream.map(|it| &it.gradient));
        let keys = self.problem.extents.keys;
        let range = tensors.map(Heads::len).fold(4 * self.parts() * self.rows() + keys + grid.space.k, usize::max);
        // A sink counts the cells of a padded batch, which for sequences end to end no buffer holds.
        let range = range.max(grid.space.cells());
        Ok(Common {
            address: hardware.address_type(range)?.max(address),
            format: (element.stored(), width),
            held: held.each_ref().map(|it| matrices(it, held_width, &Arena::default())),
            streams: FactorsLaunch::new(lhs, rhs),
        })
    }
}

/// The arguments that every pass's kernel takes.
struct Common {
    address: AddressType,
    format: (ElemType, usize),
    held: [MatricesLaunch<Plain, HeldWidth>; 2],
    streams: FactorsLaunch<Streamed, Streamed, Streamed, StreamWidth, StreamWidth>,
}

struct Forward<'a> {
    launch: &'a AttentionLaunch<'a>,
    /// The statistics of each part of a split.
    parts: Rows,
    arena: Arena,
}

impl Forward<'_> {
    fn run<K: Sink>(&self, sink: SinkArg<K>, statistics: &Rows, empty_row: f32) -> Result<(), Refusal> {
        let AttentionLaunch { launcher: Launcher { executor, grid, .. }, problem, .. } = self.launch;
        let (Common { address, format, held: [queries, _], streams }, blueprint) =
            (self.launch.common(sink.address)?, self.launch.blueprint());
        let context = forward::ContextLaunch::new(
            problem.scoring(&self.arena, executor.hardware.cuda_cpp),
            queries,
            statistics.argument(),
            grid.space.batch,
            self.launch.parts(),
            empty_row,
            problem.scores.is_quiet,
        );
        let (on, output) = ((executor, grid.cubes, blueprint.chain.ring.units), sink.into_output(grid, None, None));
        // SAFETY: rows, keys and features are clamped or masked to projections that lie within their buffers, results
        // past an edge are dropped, and the address type reaches every buffer.
        unsafe {
            use forward::tile_attention;
            launch!(
                on,
                tile_attention::<K>(
                    address,
                    self.arena.argument(),
                    output,
                    format,
                    streams,
                    context,
                    grid.argument(),
                    blueprint
                )
            );
        }
        Ok(())
    }
}

impl Split<(), [&Rows; 2]> for Forward<'_> {
    /// Besides the statistics, which a whole row shares.
    fn state_words(&self) -> usize {
        1
    }

    fn run_whole(&self, (): (), [output, statistics]: [&Rows; 2]) -> Result<(), Refusal> {
        let (launch, hardware) = (self.launch, &self.launch.launcher.executor.hardware);
        let sink = to_heads(&[output], launch.layout(&Arena::default()), launch.result_width(), hardware)?;
        self.run(sink, statistics, launch.problem.scores.empty_row)
    }

    fn add_partials(&self, (): (), _: Accumulator) -> Result<(), Refusal> {
        Err(Refusal::Malformed("only a plain sum is merged atomically"))
    }

    fn store_partials(&self, (): (), partials: &Partials) -> Result<(), Refusal> {
        let hardware = &self.launch.launcher.executor.hardware;
        self.run(partials.words.store(false, self.launch.result_width(), hardware)?, &self.parts, 0.0)
    }

    fn merge_partials(
        &self,
        Partials { words, parts }: &Partials,
        [output, statistics]: [&Rows; 2],
    ) -> Result<(), Refusal> {
        let (executor, problem, rows) = (self.launch.launcher.executor, self.launch.problem, self.launch.rows());
        let hardware = &executor.hardware;
        let sink = to_heads(&[output], self.launch.layout(&Arena::default()), hardware.line(Element::F32), hardware)?;
        let (lines, units) = (words.columns / sink.width, hardware.flat_units());
        let sharers = merge_sharers(rows * lines, *parts, hardware);
        let parts = merge::PartsLaunch::new(
            words.argument(),
            self.parts.argument(),
            *parts,
            rows,
            lines,
            sharers,
            problem.scores.late_scale(),
        );
        let address = hardware.address_type(words.len().max(self.parts.len()))?.max(sink.address);
        let (on, format) = ((executor, (rows * lines).div_ceil(units / sharers), units), (sink.stored, sink.width));
        // SAFETY: the parts are dense copies of the results, and the kernel stops at the last line.
        unsafe {
            use merge::merge_attention;
            launch!(
                on,
                merge_attention(
                    address,
                    format,
                    sink.sink,
                    statistics.argument(),
                    parts,
                    problem.scores.empty_row,
                    units
                )
            );
        }
        Ok(())
    }
}

struct Backward<'a> {
    launch: &'a AttentionLaunch<'a>,
    bias: Option<&'a BiasGradient>,
    arena: Arena,
}

impl Producer for Backward<'_> {
    fn launcher(&self) -> &Launcher<'_> {
        &self.launch.launcher
    }

    fn width(&self) -> usize {
        self.launch.result_width()
    }

    fn bindings(&self) -> usize {
        self.launch.bindings(&self.arena) + self.bias.iter().len()
    }

    fn launch<K: Sink>(&self, output: OutputLaunch<K>, address: AddressType) -> Result<(), Refusal> {
        let AttentionLaunch { launcher: Launcher { executor, grid, .. }, problem, pass, upstream, .. } = self.launch;
        let Upstream { terms, .. } = upstream.expect("a backward pass has an upstream gradient");
        let (extents, blueprint, holds_keys) = (&problem.extents, self.launch.blueprint(), *pass == Pass::KeyGradients);
        let address = executor.hardware.address_type(self.bias.map_or(0, |it| it.cells.len()))?.max(address);
        let Common { address, format, held: [first, second], streams } = self.launch.common(address)?;
        let to_bias = self.bias.map(|BiasGradient { cells, is_shared }| {
            let (own, shared) = ((!is_shared).then(|| cells.argument()), is_shared.then(|| cells.argument()));
            backward::ToBiasLaunch::new(
                own.into(),
                shared.into(),
                places(&extents.by_query(cells.strides, extents.keys)),
            )
        });
        let copied_terms = self.arena.copy(&terms.buffer);
        let context = backward::ContextLaunch::new(
            problem.scoring(&self.arena, executor.hardware.cuda_cpp),
            first,
            second,
            copied_terms.is_none().then(|| terms.argument()).into(),
            copied_terms.into(),
            to_bias.into(),
            self.launch.parts(),
            holds_keys,
        );
        let on = (executor, grid.cubes, blueprint.chain.ring.units);
        // SAFETY: as for the forward pass. A bias's gradient is written only where a query sees a key.
        unsafe {
            use backward::tile_attention_backward;
            launch!(
                on,
                tile_attention_backward::<K>(
                    address,
                    self.arena.argument(),
                    output,
                    format,
                    streams,
                    context,
                    grid.argument(),
                    blueprint
                )
            );
        }
        Ok(())
    }
}
