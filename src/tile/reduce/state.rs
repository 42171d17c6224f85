//! What a stretch of terms comes to, and how two stretches combine.

use cubecl::prelude::*;

use super::{Lanes, Terms};
use crate::tile::layout::{are_finite, are_nan, places_in_total_order};

/// What the fields of a [`PartialState`] mean. Every row reduction is associative and commutative up to rounding.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Combiner {
    /// This many sums, from `a` on. With none, rows are only rewritten.
    Sums(usize),
    Product,
    /// `a` is the extreme, or NaN if any term is. If `marked`, `mark` is where it first occurs.
    Extreme {
        greatest: bool,
        marked: bool,
    },
    /// `a` is the last term under [`f32::total_cmp`], which also orders the zeros and NaN by their signs.
    LastInOrder,
    /// `a` is the greatest term, and `b` the sum of `exp(term - a)`. If `weighed`, each term has a weight: `c` is
    /// the weighted sum of `a - term`, and `d` the sum of the weights.
    Exponentials {
        weighed: bool,
    },
    /// `a` is one of the finite terms or 0, and `d` the mean's distance from it, which keeps the digits that a large common
    /// offset would take. `b` is the sum of squared distances from the mean, and `c` the count.
    Moments,
}

impl Combiner {
    /// The 32-bit words that a partial state takes in memory.
    pub fn words(self) -> usize {
        match self {
            Self::Sums(count) => count,
            Self::Product | Self::LastInOrder => 1,
            Self::Extreme { marked, .. } => 1 + usize::from(marked),
            Self::Exponentials { weighed: false } => 2,
            Self::Exponentials { weighed: true } | Self::Moments => 4,
        }
    }

    pub fn is_marked(self) -> bool {
        matches!(self, Self::Extreme { marked: true, .. })
    }

    fn neutral(self) -> f32 {
        match self {
            Self::Sums(_) | Self::Moments => 0.0,
            Self::Product => 1.0,
            Self::Extreme { greatest: true, .. } => f32::NEG_INFINITY,
            Self::Extreme { greatest: false, .. } => f32::INFINITY,
            Self::LastInOrder => f32::from_bits(u32::MAX),
            // Finite, so that a stretch of masked terms is never shifted by -inf into NaN.
            Self::Exponentials { .. } => f32::MIN,
        }
    }
}

/// One partial state in each lane.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub struct PartialState {
    pub a: Terms,
    pub b: Terms,
    pub c: Terms,
    pub d: Terms,
    pub mark: Vector<u32, Lanes>,
    #[cube(comptime)]
    pub combiner: Combiner,
}

impl DerefExpand for PartialStateExpand {
    type Target = Self;

    fn __expand_deref_method(&self, _: &Scope) -> Self {
        *self
    }
}

#[cube]
impl PartialState {
    pub fn empty(#[comptime] combiner: Combiner) -> PartialState {
        let zero = Terms::new(0.0f32);
        // WGSL has no literal for infinity.
        let neutral = f32::reinterpret(comptime![combiner.neutral().to_bits()].runtime());
        PartialState { a: Terms::new(neutral), b: zero, c: zero, d: zero, mark: Vector::new(u32::MAX), combiner }
    }

    /// A partial state of the same row reduction with these fields.
    pub fn like(&self, a: Terms, b: Terms, c: Terms, d: Terms) -> PartialState {
        PartialState { a, b, c, d, mark: Vector::new(u32::MAX), combiner: comptime![self.combiner] }
    }

    /// The partial state of some terms under [`Combiner::Exponentials`], at one exponential each and with no weights.
    pub fn of_exponentials(&self, terms: &Sequence<Terms>) -> PartialState {
        let mut greatest = Terms::new(f32::MIN);
        #[unroll]
        for i in 0..terms.len() {
            greatest = max(greatest, terms[i]);
        }
        let mut total = Terms::new(0.0f32);
        #[unroll]
        for i in 0..terms.len() {
            total += (terms[i] - greatest).exp();
        }
        self.like(greatest, total, Terms::new(0.0f32), Terms::new(0.0f32))
    }

    pub fn merge(&mut self, other: PartialState) {
        match comptime![self.combiner] {
            Combiner::Sums(_) => {
                self.a += other.a;
                self.b += other.b;
                self.c += other.c;
            }
            Combiner::Product => self.a *= other.a,
            Combiner::Extreme { greatest, marked } => {
                let beyond = if greatest { other.a.greater_than(&self.a) } else { other.a.less_than(&self.a) };
                let mut wins = beyond.or(are_nan(other.a));
                if marked {
                    let lost = are_nan(self.a);
                    let ties = select_many(lost, are_nan(other.a), other.a.equal(&self.a));
                    wins = select_many(ties, other.mark.less_than(&self.mark), wins);
                    self.mark = select_many(wins, other.mark, self.mark);
                }
                self.a = select_many(wins, other.a, self.a);
            }
            Combiner::LastInOrder => {
                let wins = places_in_total_order(other.a).greater_than(&places_in_total_order(self.a));
                self.a = select_many(wins, other.a, self.a);
            }
            Combiner::Exponentials { weighed } => {
                let (grows, gap) = (other.a.greater_than(&self.a), (other.a - self.a).abs());
                let shrink = (-gap).exp();
                self.b = select_many(grows, self.b * shrink + other.b, other.b * shrink + self.b);
                self.a = select_many(grows, other.a, self.a);
                if weighed {
                    // The gap to an empty stretch may be infinite.
                    let (lower, zero) = (select_many(grows, self.d, other.d), Terms::new(0.0f32));
                    self.c += other.c + select_many(lower.equal(&zero), zero, lower * gap);
                    self.d += other.d;
                }
            }
            Combiner::Moments => {
                let count = self.c + other.c;
                self.a = select_many(self.c.equal(&Terms::new(0.0f32)), other.a, self.a);
                let gap = (other.a - self.a) + (other.d - self.d);
                let shift = gap * (other.c / max(count, Terms::new(1.0f32)));
                self.b += other.b + shift * self.c * gap;
                // An infinite mean has to stay so, and the gap to it would make it NaN.
                let both = self.d + other.d;
                self.d = select_many(are_finite(both), self.d + shift, both);
                self.c = count;
            }
        }
    }

    pub fn replace(&mut self, other: PartialState) {
        self.a = other.a;
        self.b = other.b;
        self.c = other.c;
        self.d = other.d;
        self.mark = other.mark;
    }

    /// Gives every lane the partial state of all lanes.
    pub fn join_lanes(&mut self, #[comptime] lanes: usize) {
        let mut joined = PartialState::empty(comptime![self.combiner]);
        joined.replace(self.lane(0usize));
        #[unroll]
        for lane in 1..lanes {
            joined.merge(self.lane(lane));
        }
        self.replace(joined);
    }

    fn lane(&self, #[comptime] lane: usize) -> PartialState {
        PartialState {
            a: Terms::new(self.a.extract(lane)),
            b: Terms::new(self.b.extract(lane)),
            c: Terms::new(self.c.extract(lane)),
            d: Terms::new(self.d.extract(lane)),
            mark: Vector::new(self.mark.extract(lane)),
            combiner: comptime![self.combiner],
        }
    }

    pub fn field(&self, #[comptime] nth: usize) -> Terms {
        if comptime![nth == 0] {
            self.a
        } else if comptime![nth == 1] {
            self.b
        } else if comptime![nth == 2] {
            self.c
        } else {
            self.d
        }
    }

    /// Stores the first `cells` lanes: lanes `lane_step` apart, and words `word_step` apart.
    pub fn store(&self, memory: &mut [u32], at: usize, steps: (usize, usize), #[comptime] cells: usize) {
        let (lane_step, word_step) = steps;
        let combiner = comptime![self.combiner];
        #[unroll]
        for word in 0..comptime![combiner.words()] {
            #[unroll]
            for lane in 0..cells {
                let bits = if comptime![combiner.is_marked() && word == 1] {
                    self.mark.extract(lane)
                } else {
                    u32::reinterpret(self.field(word).extract(lane))
                };
                memory[at + word * word_step + lane * lane_step] = bits;
            }
        }
    }

    /// Reads what [`Self::store`] left. A single cell goes to every lane.
    pub fn load(&self, memory: &[u32], at: usize, steps: (usize, usize), #[comptime] cells: usize) -> PartialState {
        let (lane_step, word_step) = steps;
        let combiner = comptime![self.combiner];
        let mut words = Sequence::<Vector<u32, Lanes>>::new();
        let mut fields = Sequence::<Terms>::new();
        #[unroll]
        for word in 0..4usize {
            let mut bits = Vector::<u32, Lanes>::new(0u32);
            if comptime![word < combiner.words()] {
                bits = Vector::new(memory[at + word * word_step]);
                #[unroll]
                for lane in 1..cells {
                    bits.insert(lane, memory[at + word * word_step + lane * lane_step]);
                }
            }
            words.push(bits);
            fields.push(Terms::reinterpret(bits));
        }
        PartialState {
            a: fields[0usize],
            b: fields[1usize],
            c: fields[2usize],
            d: fields[3usize],
            mark: words[1usize],
            combiner,
        }
    }
}
