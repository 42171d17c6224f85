use cubecl::ir::UIntKind;
use cubecl::prelude::*;
use cubecl::server::Handle;

use crate::kernels::dropout::Dropout;
use crate::signature::{Notation, Signature};
use crate::tile::{Axis, Element, Projection, Space};

/// A unit holds its share of a row's features in registers.
pub const MAX_HEAD_SIZE: usize = 256;

/// A tensor of `[batch, heads, positions, last]`. A stride of 0 broadcasts.
#[derive(Clone, Debug)]
pub struct Heads {
    pub buffer: Handle,
    pub stored: ElemType,
    pub strides: [usize; 4],
}

impl Heads {
    pub fn len(&self) -> usize {
        self.buffer.size_in_used() as usize / self.stored.size()
    }

    pub fn argument(&self) -> BufferArg {
        // SAFETY: the length is the buffer's own.
        unsafe { BufferArg::from_raw_parts(self.buffer.clone(), self.len()) }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extents {
    pub batch: usize,
    pub key_heads: usize,
    /// The query heads that share a key head.
    pub group: usize,
    pub queries: usize,
    pub keys: usize,
    pub key_size: usize,
    pub value_size: usize,
}

impl Extents {
    /// Those of these sequences as a padded batch. It has two positions at least, so that they have a stride.
    pub fn of_sequences(self, offsets: &[usize]) -> Self {
        let longest = offsets.windows(2).map(|pair| pair[1] - pair[0]).fold(2, usize::max);
        Self { batch: offsets.len().saturating_sub(1), queries: longest, keys: longest, ..self }
    }

    /// A key head's rows. They go through the group before they move on a position, so that later rows see more keys.
    pub fn rows(&self) -> usize {
        self.queries * self.group
    }

    /// Of a tensor with a position for each query. Its `k` is the rows, and its free axis the `last` dimension.
    pub fn by_query(&self, [batch, head, position, step]: [usize; 4], last: usize) -> Projection {
        let heads = Axis::new([(self.batch, batch), (self.key_heads, head * self.group)]);
        Projection::new(heads, Axis::new([(last, step)]), Axis::new([(self.queries, position), (self.group, head)]))
    }

    /// The same for a tensor with a position for each key.
    pub fn by_key(&self, strides: [usize; 4], last: usize) -> Projection {
        Self { group: 1, queries: self.keys, ..*self }.by_query(strides, last)
    }

    pub fn space(&self, pass: Pass) -> Space {
        let (m, k) = if pass == Pass::KeyGradients { (self.keys, self.rows()) } else { (self.rows(), self.keys) };
        let n = match pass {
            Pass::Forward => self.value_size,
            Pass::QueryGradient => self.key_size,
            Pass::KeyGradients => self.key_size + self.value_size,
        };
        Space { batch: self.batch * self.key_heads, m, n, k }
    }
}

/// The strides of a result, which lies as `[batch, positions, heads, size]` so that joining the heads copies nothing.
pub fn result_strides([_, heads, positions, size]: [usize; 4]) -> [usize; 4] {
    [positions * heads * size, size, heads * size, 1]
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Pass {
    Forward,
    /// And the bias's.
    QueryGradient,
    /// And the values'.
    KeyGradients,
}

/// What happens between a product and its weight, in this order.
#[derive(Clone, Debug, Default)]
pub struct Scores {
    pub scale: f32,
    pub softcap: Option<f32>,
    pub bias: Option<Heads>,
    /// Each replaces the scores that it marks by a value. All are of one type.
    pub masks: Vec<(Heads, f32)>,
    /// The last query sees every key, and each one before it one fewer.
    pub is_causal: bool,
    /// Two i32 for each sequence: how many of the keys it has, and how many its last query would see under a causal
    /// mask. Keys past the first are never read.
    pub spans: Option<Handle>,
    /// Where each sequence starts and where the last ends, if they lie end to end along the positions of one batch entry.
    /// None is empty. The [extents](Extents::of_sequences) are then those of a padded batch.
    pub offsets: Option<Handle>,
    /// The softmax has a further term of 1.
    pub is_quiet: bool,
    /// What a row gets if all its scores are -inf.
    pub empty_row: f32,
    /// On the weights.
    pub dropout: Option<Dropout>,
}

impl Scores {
    /// Every buffer that they read, with its type.
    pub(super) fn inputs(&self) -> impl Iterator<Item = (&Handle, ElemType)> {
        let tensors = self.bias.iter().chain(self.masks.iter().map(|it| &it.0)).map(|it| (&it.buffer, it.stored));
        let words = self.spans.iter().chain(&self.offsets).chain(self.dropout.iter().map(|it| &it.seed));
        tensors.chain(words.map(|it| (it, ElemType::UInt(UIntKind::U32))))
    }

    /// Whether scaling keeps the order of the products and nothing follows it. It then waits for the exponential, where
    /// it is free.
    pub(super) fn scales_late(&self) -> bool {
        self.scale > 0.0 && self.softcap.is_none() && self.bias.is_none() && self.masks.is_empty()
    }

    /// The first mask that hides the same keys from all rows of a key head, as one for padding does.
    pub(super) fn padding_mask(&self, extents: &Extents) -> Option<usize> {
        self.masks
            .iter()
            .position(|(it, _)| it.strides[2] == 0 && (it.strides[1] == 0 || extents.group == 1) && it.strides[3] > 0)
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
        let notation = Notation::Heads(if self.scores.is_causal { " causal" } else { "" });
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
        let masks = self.scores.masks.iter().map(|it| &it.0);
        [&self.query, &self.key, &self.value].into_iter().chain(&self.scores.bias).chain(masks)
    }
}
