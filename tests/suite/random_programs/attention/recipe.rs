//! The ways in which a model may spell an attention, as data.

use proptest::bool::weighted;
use proptest::option;
use proptest::prelude::*;
use proptest::sample::select;

use crate::random_programs::program::Fate;

#[derive(Clone, Copy, Debug)]
pub struct Recipe {
    pub spelling: Spelling,
    pub batch: u8,
    /// There are `groups * heads_per_group` heads.
    pub groups: u8,
    pub heads_per_group: u8,
    /// The number of queries or of keys, whichever the step's first operand leaves open.
    pub length: u8,
    /// The query, the key and the value.
    pub operands: [Operand; 3],
    /// The value is repeated only after the softmax.
    pub is_value_late: bool,
    pub adjustments: [Option<Adjustment>; 3],
    /// An intermediate that the program holds until the block ends, or reads at once.
    pub held: Option<(Part, Fate)>,
    pub ending: Ending,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Spelling {
    AtRank4,
    AtRank3,
    /// `module::attention`.
    Module,
}

#[derive(Clone, Copy, Debug)]
pub struct Operand {
    pub heads: Heads,
    pub has_one_batch: bool,
    /// Its last position has just been appended.
    pub is_cached: bool,
    /// Without one, heads broadcast wherever Burn lets them.
    pub repetition: Option<Repetition>,
    /// This comes after the repetition.
    pub touch: Option<Touch>,
}

/// How many heads an operand has before any repetition.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Heads {
    Every,
    OnePerGroup,
    One,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Repetition {
    /// `unsqueeze_dim`, `expand` and `reshape`.
    Expanded,
    /// The same with `repeat_dim` for `expand`.
    Copied,
    /// Expanded while the heads follow the positions, and swapped afterwards.
    BeforeSwap,
    /// Expanded along a dimension before the heads, which gives them in another order.
    Cycled,
    /// `repeat_dim` alone.
    Tiled,
}

#[derive(Clone, Copy, Debug)]
pub enum Touch {
    Halved,
    Rotary,
}

/// A step between the first product and the softmax.
#[derive(Clone, Copy, Debug)]
pub enum Adjustment {
    Times,
    Over,
    Softcap,
    Bias(Spread),
    Hide(Spread),
    Causal,
}

/// The dimensions along which a bias or a mask varies, besides the keys.
#[derive(Clone, Copy, Debug)]
pub enum Spread {
    PerQuery,
    PerBatch,
    PerHead,
    Everywhere,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Part {
    /// An operand as its repetition leaves it, by its place among the query, the key and the value.
    Repeated(u8),
    Product,
    Scores,
    Weights,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ending {
    HeadsApart,
    HeadsMerged,
    Projected,
}

pub fn recipes() -> impl Strategy<Value = Recipe> {
    use {Adjustment::*, Ending::*, Part::*, Spelling::*, Spread::*};
    let spread = || select(&[PerQuery, PerBatch, PerHead, Everywhere][..]);
    let adjustment = || {
        let any = prop_oneof![
            5 => select(&[Times, Over, Times, Softcap, Causal][..]),
            2 => spread().prop_map(Bias),
            2 => spread().prop_map(Hide),
        ];
        option::weighted(0.4, any)
    };
    // The value is often spelled as the key is.
    let three_operands = (operands(0.45, 0.4), operands(0.75, 0.75), option::weighted(0.6, operands(0.75, 0.7)))
        .prop_map(|(query, key, value)| [query, key, value.unwrap_or(key)]);
    let part = select(&[Repeated(0), Repeated(1), Repeated(1), Repeated(2), Product, Scores, Weights, Weights][..]);
    (
        select(&[AtRank4, AtRank4, AtRank3, Module, Module][..]),
        (1..=2u8, 1..=2u8, 2..=3u8, select(&[4, 5, 1][..])),
        three_operands,
        weighted(0.25),
        [adjustment(), adjustment(), adjustment()],
        option::weighted(0.3, (part, select(&[Fate::Keep, Fate::Keep, Fate::Discard, Fate::Read][..]))),
        select(&[HeadsApart, HeadsApart, HeadsMerged, Projected][..]),
    )
        .prop_map(|(spelling, extents, operands, is_value_late, adjustments, held, ending)| {
            let (batch, groups, heads_per_group, length) = extents;
            Recipe {
                spelling,
                batch,
                groups,
                heads_per_group,
                length,
                operands,
                is_value_late,
                adjustments,
                held,
                ending,
            }
        })
}

fn operands(chance_of_fewer_heads: f64, chance_of_repetition: f64) -> impl Strategy<Value = Operand> {
    use Repetition::*;
    let repetition = select(&[Expanded, Expanded, Expanded, Copied, Copied, BeforeSwap, Cycled, Tiled][..]);
    (
        option::weighted(chance_of_fewer_heads, select(&[Heads::OnePerGroup, Heads::One][..])),
        weighted(0.15),
        weighted(0.1),
        option::weighted(chance_of_repetition, repetition),
        option::weighted(0.15, select(&[Touch::Halved, Touch::Rotary][..])),
    )
        .prop_map(|(heads, has_one_batch, is_cached, repetition, touch)| Operand {
            heads: heads.unwrap_or(Heads::Every),
            has_one_batch,
            is_cached,
            repetition,
            touch,
        })
}

impl Recipe {
    pub fn heads(&self) -> usize {
        usize::from(self.groups * self.heads_per_group)
    }

    /// The batch and the heads of an operand before any repetition.
    pub fn stored(&self, nth: usize) -> [usize; 2] {
        let Operand { heads, has_one_batch, .. } = self.operands[nth];
        let heads = match heads {
            Heads::Every => self.heads(),
            Heads::OnePerGroup => self.groups.into(),
            Heads::One => 1,
        };
        [if has_one_batch { 1 } else { self.batch.into() }, heads]
    }

    /// The nearest recipe that Burn accepts and whose results can be compared.
    pub fn made_valid(mut self, backward: bool) -> Self {
        let is_module = self.spelling == Spelling::Module;
        if self.spelling == Spelling::AtRank3 {
            self.batch = 1;
        }
        // The gradient of a softmax that is nearly one-hot is mostly the rounding of terms that cancel.
        if backward && !is_module {
            self.adjustments[0] = Some(Adjustment::Over);
        }
        // A projection would make those terms larger.
        if backward && self.ending == Ending::Projected {
            self.ending = Ending::HeadsMerged;
        }
        let [query, key, value] = &mut self.operands;
        // Burn's fusion gives the operation's result the batch and the heads of the query.
        if is_module {
            query.has_one_batch = false;
            query.repetition.get_or_insert(Repetition::Expanded);
        }
        // Autodiff writes the operation as products, which take no groups.
        let is_grouped = |it: &Operand| it.heads == Heads::OnePerGroup && it.repetition.is_none();
        if !(is_module && !backward && is_grouped(key) && is_grouped(value)) && self.groups > 1 {
            for operand in self.operands.iter_mut().filter(|it| is_grouped(it)) {
                operand.repetition = Some(Repetition::Expanded);
            }
        }
        self
    }
}

impl Spread {
    pub fn shape(self, scores @ [batch, heads, queries, keys]: [usize; 4]) -> [usize; 4] {
        match self {
            Self::PerQuery => [1, 1, queries, keys],
            Self::PerBatch => [batch, 1, 1, keys],
            Self::PerHead => [1, heads, 1, keys],
            Self::Everywhere => scores,
        }
    }
}
