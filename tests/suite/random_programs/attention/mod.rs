//! Attention as models write it, near the edges of what the drop-in takes for one.

pub mod recipe;

use burn::prelude::*;
use burn::tensor::activation::softmax;
use burn::tensor::ops::AttentionModuleOptions;
use burn::tensor::{DType, module};
use burn_tile::ops;

use self::recipe::{Adjustment, Ending, Part, Recipe, Repetition, Spelling, Touch};
use super::machine::{LEAF_BOUND, Machine, Value, cropped, is_reference};
use super::program::{Fate, Pick};
use crate::reference::Host;

/// Larger heads are Burn's, and each further size is a compile.
const LARGEST_HEAD: usize = 8;
const MOST_POSITIONS: usize = 260;
const SOFTCAP: f64 = 4.0;

impl Machine<'_> {
    /// Through each door in turn, with the keys as the values too.
    pub fn attend(&mut self, query: Tensor<3>, second: Pick, door: usize) {
        let [heads, _, size] = query.dims();
        if size > LARGEST_HEAD {
            return self.finished.push(query);
        }
        let key = self.pick(second, [heads, 5, size], |[own, _, last]| own == heads && last == size).clamped().0;
        let options = AttentionModuleOptions { scale: Some(1.0 / 64.0), ..Default::default() };
        let output = match door {
            0 => softmax(query.matmul(key.clone().transpose()) / 64.0, 2).matmul(key),
            _ => {
                let (attend, key) = (if door == 1 { module::attention } else { ops::attention }, key.unsqueeze());
                attend(query.unsqueeze(), key.clone(), key, None, None, options).squeeze_dim(0)
            }
        };
        self.finished.push(output + 0.5);
    }

    pub fn attention(&mut self, recipe: Recipe, first: Value, second: Pick, role: usize) -> Value {
        let recipe = recipe.made_valid(self.backward);
        let sources = self.sources(&recipe, first, second, role);
        let block = Block { machine: self, recipe, held: None };
        let (output, bound) = match recipe.spelling {
            Spelling::AtRank4 => block.run(sources, Block::by_hand::<4, 5>),
            Spelling::AtRank3 => block.run(sources, Block::by_hand::<3, 4>),
            Spelling::Module => block.run(sources, Block::by_module),
        };
        self.rounded(output, bound)
    }

    /// The query, the key and the value, with the batch and the heads as one dimension. `first` is the next of them
    /// from `role` whose heads it has, so that it often keeps its layout.
    fn sources(&mut self, recipe: &Recipe, first: Value, second: Pick, role: usize) -> [Tensor<3>; 3] {
        let matrices = |nth: usize| recipe.stored(nth).iter().product::<usize>();
        let role = (role..role + 3).map(|it| it % 3).find(|it| matrices(*it) == first.0.dims()[0]).unwrap_or(role);
        // Scores without a scale must stay small, since an exponential magnifies their rounding.
        let mut first = cropped(first.within(LEAF_BOUND).0, [matrices(role), MOST_POSITIONS, LARGEST_HEAD]);
        let ([present, rows, size], length) = (first.dims(), usize::from(recipe.length));
        if present < matrices(role) {
            first = Tensor::cat(vec![first, self.leaf([matrices(role) - present, rows, size]).0], 0);
        }
        let [queries, keys] = if role == 0 { [rows, length] } else { [length, rows] };
        let (key_size, mut first) = (if role == 2 { 4 } else { size }, Some(first));
        std::array::from_fn(|nth| {
            let shape = [matrices(nth), [queries, keys, keys][nth], [key_size, key_size, size][nth]];
            let given = first.take_if(|_| nth == role);
            given.unwrap_or_else(|| self.pick(second, shape, |other| other == shape).within(LEAF_BOUND).0)
        })
    }
}

/// One attention while it is being written.
struct Block<'m, 'a> {
    machine: &'m mut Machine<'a>,
    recipe: Recipe,
    /// A tensor of either rank, inside what is to become of it when the block ends.
    held: Option<Release<'a>>,
}

type Release<'a> = Box<dyn FnOnce(&mut Machine<'a>)>;

impl<'a> Block<'_, 'a> {
    /// The output, and its largest magnitude.
    fn run<const D: usize>(
        mut self,
        sources: [Tensor<3>; 3],
        attend: fn(&mut Self, [Tensor<3>; 3]) -> Tensor<D>,
    ) -> (Tensor<3>, usize) {
        let output = attend(&mut self, sources);
        // A rotary embedding may have doubled the values.
        let ([batch, heads, queries, size], bound) = (extents(&output), 2 * LEAF_BOUND);
        let merged = |it: Tensor<D>| it.swap_dims(D - 3, D - 2).reshape([batch, queries, heads * size]);
        let result = match self.recipe.ending {
            Ending::HeadsApart => (at_rank_3(output), bound),
            Ending::HeadsMerged => (merged(output), bound),
            Ending::Projected => {
                (merged(output).matmul(self.machine.leaf([1, heads * size, 4]).0), bound * LEAF_BOUND * heads * size)
            }
        };
        if let Some(release) = self.held {
            release(self.machine);
        }
        result
    }

    /// `E` is the rank during a repetition.
    fn by_hand<const D: usize, const E: usize>(&mut self, sources: [Tensor<3>; 3]) -> Tensor<D> {
        let [query, key, mut value] = self.stored::<D>(sources);
        let (query, key) = (self.operand::<D, E>(0, query), self.operand::<D, E>(1, key));
        if !self.recipe.is_value_late {
            value = self.operand::<D, E>(2, value);
        }
        let mut scores = self.hold(Part::Product, query.matmul(key.transpose()));
        let mut is_masked = false;
        for adjustment in self.recipe.adjustments.into_iter().flatten() {
            let shape @ [batch, _, queries, keys] = extents(&scores);
            scores = match adjustment {
                Adjustment::Times => scores * 0.25,
                Adjustment::Over => scores / 8.0,
                // Devices differ on the `tanh` of an infinity.
                Adjustment::Softcap if is_masked => scores,
                Adjustment::Softcap => (scores / SOFTCAP).tanh() * SOFTCAP,
                // A bias may have more heads than the scores.
                Adjustment::Bias(spread) => {
                    scores + self.bias(spread.shape([batch, self.recipe.heads(), queries, keys]))
                }
                Adjustment::Hide(spread) => scores.mask_fill(self.mask(spread.shape(shape)), f32::NEG_INFINITY),
                Adjustment::Causal => {
                    let future = Tensor::<2, Bool>::tril_mask([queries, keys], 0, self.machine.device);
                    scores.mask_fill(future.unsqueeze(), -1e9)
                }
            };
            is_masked |= matches!(adjustment, Adjustment::Hide(_) | Adjustment::Causal);
        }
        let weights = softmax(self.hold(Part::Scores, scores), D - 1);
        let weights = self.hold(Part::Weights, weights);
        if self.recipe.is_value_late {
            value = self.operand::<D, E>(2, value);
        }
        weights.matmul(value)
    }

    fn by_module(&mut self, sources: [Tensor<3>; 3]) -> Tensor<4> {
        let [query, key, value] = self.stored::<4>(sources);
        let [query, key, value] = [(0, query), (1, key), (2, value)].map(|(nth, it)| self.operand::<4, 5>(nth, it));
        let ([batch, heads, queries, _], keys) = (query.dims(), key.dims()[2]);
        let (mut options, mut mask, mut bias) = (AttentionModuleOptions::default(), None, None);
        for adjustment in self.recipe.adjustments.into_iter().flatten() {
            match adjustment {
                Adjustment::Times => options.scale = Some(0.25),
                Adjustment::Over => options.scale = Some(0.125),
                Adjustment::Softcap => options.softcap = Some(SOFTCAP),
                Adjustment::Bias(spread) => bias = Some(self.bias(spread.shape([batch, heads, queries, keys]))),
                Adjustment::Hide(spread) => mask = Some(self.mask(spread.shape([batch, heads, queries, keys]))),
                // Burn's gradient is NaN for a query that comes before every key.
                Adjustment::Causal => options.is_causal = !self.machine.backward || queries <= keys,
            }
        }
        if !is_reference(self.machine.device) {
            return module::attention(query, key, value, mask, bias, options);
        }
        // The CPU backend's own attention refuses operands that broadcast, and products refuse groups.
        let [key, value] = [key, value].map(|it| repeated::<4, 5>(it, heads, Repetition::Expanded));
        module::attention_fallback(query, key, value, mask, bias, options)
    }

    /// The operands before any repetition.
    fn stored<const D: usize>(&self, sources: [Tensor<3>; 3]) -> [Tensor<D>; 3] {
        let mut sources = sources.into_iter();
        std::array::from_fn(|nth| {
            let source = sources.next().unwrap();
            let ([batch, heads], [_, positions, size]) = (self.recipe.stored(nth), source.dims());
            let x = source.reshape(last_of::<D>([batch, heads, positions, size]));
            if !self.recipe.operands[nth].is_cached || positions == 1 {
                return x;
            }
            let (past, new) = (x.clone().slice_dim(D - 2, ..positions - 1), x.slice_dim(D - 2, positions - 1..));
            Tensor::cat(vec![past, new], D - 2)
        })
    }

    fn operand<const D: usize, const E: usize>(&mut self, nth: u8, mut x: Tensor<D>) -> Tensor<D> {
        let operand = self.recipe.operands[usize::from(nth)];
        if let Some(repetition) = operand.repetition {
            x = repeated::<D, E>(x, self.recipe.heads(), repetition);
        }
        let ([.., positions, size], x) = (extents(&x), self.hold(Part::Repeated(nth), x));
        match operand.touch {
            Some(Touch::Halved) => x * 0.5,
            Some(Touch::Rotary) if size > 1 => {
                let [cosines, sines] = [(); 2].map(|()| {
                    let table = self.machine.integers(last_of::<D>([1, 1, positions, size]));
                    table.map(|_, it| it.clamp(-1.0, 1.0)).upload_as(DType::F32, self.machine.device)
                });
                let (low, high) = (x.clone().slice_dim(D - 1, ..size / 2), x.clone().slice_dim(D - 1, size / 2..));
                x * cosines + Tensor::cat(vec![-high, low], D - 1) * sines
            }
            _ => x,
        }
    }

    fn bias<const D: usize>(&mut self, shape @ [batch, heads, queries, keys]: [usize; 4]) -> Tensor<D> {
        self.machine.leaf([batch * heads, queries, keys]).0.reshape(last_of::<D>(shape))
    }

    /// It never hides the first key, since the softmax of a row that sees nothing is NaN.
    fn mask<const D: usize>(&mut self, shape @ [.., keys]: [usize; 4]) -> Tensor<D, Bool> {
        let draws = self.machine.integers(shape).values;
        let hidden: Vec<bool> =
            draws.iter().enumerate().map(|(at, it)| !at.is_multiple_of(keys) && *it > 0.0).collect();
        Tensor::from_data(TensorData::new(hidden, last_of::<D>(shape)), self.machine.device)
    }

    /// Passes `x` on, having held or read it if the recipe says so.
    fn hold<const D: usize>(&mut self, part: Part, x: Tensor<D>) -> Tensor<D> {
        let Some((_, fate)) = self.recipe.held.filter(|it| it.0 == part) else { return x };
        // A tolerance follows from the largest value, which must not be a mask's fill.
        let compared = move |it: Tensor<D>| at_rank_3(if part == Part::Scores { it.clamp_min(-64.0) } else { it });
        let held = x.clone();
        match (fate, part) {
            (Fate::Read, _) => self.machine.read.push(Host::read(compared(held)).flat()),
            (Fate::Discard, _) => self.held = Some(Box::new(move |_| drop(held))),
            (Fate::Keep, Part::Repeated(_)) => {
                self.held = Some(Box::new(move |machine| machine.live.push(Value(at_rank_3(held), LEAF_BOUND))));
            }
            (Fate::Keep, _) => self.held = Some(Box::new(move |machine| machine.finished.push(compared(held)))),
        }
        x
    }
}

fn repeated<const D: usize, const E: usize>(x: Tensor<D>, heads: usize, repetition: Repetition) -> Tensor<D> {
    let times = heads / extents(&x)[1];
    let stretched = |x: Tensor<D>, of_heads: usize, new: usize| {
        let mut merged = x.dims();
        let apart = x.unsqueeze_dim::<E>(new);
        let mut wide = apart.dims();
        (wide[new], merged[of_heads]) = (times, heads);
        if repetition == Repetition::Copied { apart.repeat_dim(new, times) } else { apart.expand(wide) }.reshape(merged)
    };
    match repetition {
        _ if times == 1 => x,
        Repetition::Expanded | Repetition::Copied => stretched(x, D - 3, D - 2),
        Repetition::BeforeSwap => stretched(x.swap_dims(D - 3, D - 2), D - 2, D - 1).swap_dims(D - 3, D - 2),
        Repetition::Cycled => stretched(x, D - 3, D - 3),
        Repetition::Tiled => x.repeat_dim(D - 3, times),
    }
}

/// The shape at rank 4.
fn extents<const D: usize>(x: &Tensor<D>) -> [usize; 4] {
    std::array::from_fn(|dim| (dim + D).checked_sub(4).map_or(1, |own| x.dims()[own]))
}

fn last_of<const D: usize>(shape: [usize; 4]) -> [usize; D] {
    std::array::from_fn(|dim| shape[dim + 4 - D])
}

fn at_rank_3<const D: usize>(x: Tensor<D>) -> Tensor<3> {
    let [batch, heads, rows, columns] = extents(&x);
    x.reshape([batch * heads, rows, columns])
}
