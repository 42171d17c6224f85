//! The rules, each in a file of its own. `heads`, `layers` and `sweep` hold what some of them share.

mod append;
mod attention;
mod attention_op;
mod convolution;
mod feeders;
mod gated;
mod gelu_gradient;
mod heads;
mod inverse_deviation;
mod layers;
mod low_rank;
mod positions;
mod product;
mod projections;
mod recurrent;
mod reduction;
mod rotary;
mod rotary_encoding;
mod rows;
mod scatter;
mod sweep;

use super::schedule::Rule;

/// An earlier rule has the first claim on a node. If its kernel declines, the later ones get its nodes.
pub const RULES: &[Rule] = &[
    attention::rule,
    attention_op::rule,
    low_rank::rule,
    recurrent::rule,
    gated::rule,
    projections::rule,
    positions::rule,
    gelu_gradient::rule,
    inverse_deviation::rule,
    rotary::partial,
    rotary::whole,
    rotary_encoding::rule,
    rows::widest,
    rows::narrowest,
    append::rule,
    convolution::rule,
    scatter::rule,
    feeders::rule,
    product::rule,
    reduction::rule,
];
