//! The sizes of an attention, and where its tensors' cells lie.

use cubecl::prelude::*;
use cubecl::server::Handle;

use crate::tile::{Axis, Projection, Space};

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
