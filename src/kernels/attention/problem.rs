use cubecl::ir::UIntKind;
use cubecl::prelude::*;
use cubecl::server::Handle;

use super::{Extents, Heads, Pass, ScoreFormula};
use crate::kernels::dropout::Dropout;
use crate::signature::{Notation, Signature};
use crate::tile::{Element, Space};

/// What happens between a product and its weight, in this order.
#[derive(Clone, Debug, Default)]
pub struct Scores {
    pub scale: f32,
    pub formula: Option<ScoreFormula>,
    /// The last query sees every key, and each one before it one fewer.
    pub is_causal: bool,
    /// Under a causal mask, each query sees only this many keys, the last of which is its own.
    pub window: Option<usize>,
    /// Two i32 for each sequence: how many of the keys it has, and how many its last query would see under a causal
    /// mask. Keys past the first are never read.
    pub spans: Option<Handle>,
    /// Where each sequence starts and where the last ends, if they lie end to end along the positions of one batch entry.
    /// None is empty. The [extents](Extents::of_sequences) are then those of a padded batch.
    pub offsets: Option<Handle>,
    /// The softmax has a further score, which is the formula's sink or else 0.
    pub is_quiet: bool,
    /// What a row gets if all its scores are -inf.
    pub empty_row: f32,
    /// On the weights.
    pub dropout: Option<Dropout>,
}

impl Scores {
    fn tensors(&self) -> impl Iterator<Item = &Heads> {
        self.formula.iter().flat_map(|it| &it.inputs).map(|it| &it.0)
    }

    /// Every buffer that they read, with its type.
    pub(super) fn inputs(&self) -> impl Iterator<Item = (&Handle, ElemType)> {
        let tensors = self.tensors().map(|it| (&it.buffer, it.stored));
        let words = self.spans.iter().chain(&self.offsets).chain(self.dropout.iter().map(|it| &it.seed));
        tensors.chain(words.map(|it| (it, ElemType::UInt(UIntKind::U32))))
    }

    /// Whether scaling keeps the order of the products and nothing follows it. It then waits for the exponential, where
    /// it is free.
    pub(super) fn scales_late(&self) -> bool {
        self.scale > 0.0 && self.formula.is_none()
    }

    pub(super) fn late_scale(&self) -> f32 {
        if self.scales_late() { self.scale } else { 1.0 }
    }
}

#[derive(Clone, Debug)]
pub struct Attention {
    pub extents: Extents,
    pub element: Element,
    pub query: Heads,
    pub key: Heads,
    pub value: Heads,
    pub scores: Scores,
}

impl Attention {
    pub fn signature(&self, pass: Pass) -> Signature {
        let operation = match pass {
            Pass::Forward => "attention",
            Pass::QueryGradient => "attention-query-gradient",
            Pass::KeyGradients => "attention-key-gradients",
        };
        let notation = Notation::Heads(match (self.scores.is_causal, self.scores.window) {
            (_, Some(_)) => " sliding",
            (true, None) => " causal",
            (false, None) => "",
        });
        let space = Space { n: self.extents.key_size.max(self.extents.value_size), ..self.extents.space(pass) };
        Signature { operation, notation, element: self.element, space, along_k: [false; 2], overlap: [1; 2] }
    }

    /// Every buffer that it reads.
    pub fn inputs(&self) -> impl Iterator<Item = &Handle> {
        [&self.query, &self.key, &self.value]
            .into_iter()
            .map(|it| &it.buffer)
            .chain(self.scores.inputs().map(|it| it.0))
    }

    pub(super) fn tensors(&self) -> impl Iterator<Item = &Heads> {
        [&self.query, &self.key, &self.value].into_iter().chain(self.scores.tensors())
    }
}
