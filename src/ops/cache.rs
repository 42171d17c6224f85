use std::ops::Range;

use burn::backend::DispatchTensor;
use burn::tensor::ops::AttentionModuleOptions;
use burn::tensor::{DType, Int, Tensor, TensorData};
use burn_cubecl::tensor::CubeTensor;
use serde::{Deserialize, Serialize};

use super::attention::{Attend, Extras};
use super::dispatch::{Call, Check, Op, Outline};
use crate::bridge::attention::heads;
use crate::bridge::layout::{compact, dense};
use crate::kernels::attention::append;
use crate::replay::{Tensors, Visitor};
use crate::tile::Space;
use crate::tune::Tuner;
use crate::{Error, Reason};

/// The keys and values of a batch of sequences, for decoding. Each sequence has its own length.
///
/// It takes all its memory at the first [`append`](Self::append), and writes into it in place. Kernels get the lengths
/// as data, so none is compiled as it fills, and attention reads only the filled part. No gradient reaches what it holds.
///
/// ```
/// use burn::prelude::*;
/// use burn_tile::ops::KvCache;
///
/// let device = Device::default();
/// let token = |value: f32| Tensor::<4>::full([1, 1, 1, 8], value, &device);
/// let mut cache = KvCache::new(100);
/// cache.append(token(0.0), token(2.0))?;
/// cache.append(token(0.0), token(4.0))?;
/// assert_eq!(cache.lengths(), [2]);
/// assert_eq!(cache.attend(token(1.0), Default::default())?.mean().into_scalar::<f32>(), 3.0);
/// # Ok::<(), burn_tile::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct KvCache {
    capacity: usize,
    window: Option<usize>,
    lengths: Vec<usize>,
    held: Option<Held>,
}

#[derive(Clone, Debug)]
struct Held {
    tensors: [Tensor<4>; 2],
    /// Those of the queries of the latest positions.
    spans: Tensor<1, Int>,
}

impl KvCache {
    /// Room for `capacity` positions of each sequence. The first `append` sets the batch, the heads, the sizes, the type
    /// and the device.
    pub fn new(capacity: usize) -> Self {
        Self { capacity, window: None, lengths: Vec::new(), held: None }
    }

    /// Has each query see only `window` positions, as in [`sliding_attention`](super::sliding_attention). Earlier ones
    /// still take their room.
    #[must_use]
    pub fn with_window(self, window: usize) -> Self {
        Self { window: Some(window), ..self }
    }

    /// The positions that each sequence has room for.
    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// The positions that each sequence holds. There is no sequence before the first `append`.
    pub fn lengths(&self) -> &[usize] {
        &self.lengths
    }

    /// Adds `keys` and `values`, each `[batch, key heads, new positions, size]`, after each sequence's last position.
    ///
    /// # Errors
    /// As [`append_ragged`](Self::append_ragged).
    pub fn append(&mut self, keys: Tensor<4>, values: Tensor<4>) -> Result<(), Error> {
        let [batch, _, added, _] = keys.dims();
        self.append_ragged(keys, values, &vec![added; batch])
    }

    /// Adds only the first `counts[i]` new positions to sequence `i`, as for prompts that are padded at their ends.
    ///
    /// # Errors
    /// [`Error::Shape`] if a sequence would pass the capacity or the counts do not fit, and [`Error::Operands`] if the
    /// tensors are unlike each other or the earlier ones. The cache is then as it was.
    pub fn append_ragged(&mut self, keys: Tensor<4>, values: Tensor<4>, counts: &[usize]) -> Result<(), Error> {
        let (new, [batch, _, added, _]) = ([keys.clone(), values].map(Tensor::without_autodiff), keys.dims());
        if counts.len() != batch || counts.iter().any(|count| *count > added) {
            return Err(refused(format!("the counts are {counts:?}, for {batch} sequences of {added} new positions")));
        }
        let starts = self.lengths.iter().copied().chain(std::iter::repeat(0));
        let ranges: Vec<Range<usize>> = starts.zip(counts).map(|(start, count)| start..start + count).collect();
        if let Some(range) = ranges.iter().find(|it| it.end > self.capacity) {
            return Err(self.no_room(range.start, range.len()));
        }
        let spans = spans(ranges.iter().map(|it| [it.end, it.start + added]), &new[0]);
        let empty = |like: Tensor<4>| {
            let [batch, heads, _, size] = like.dims();
            Tensor::zeros([batch, heads, self.capacity, size], (&like.device(), like.dtype()))
        };
        let cached = self.held.as_ref().map_or_else(|| new.clone().map(empty), |it| it.tensors.clone());
        let tensors = self.write(cached, new, &spans)?;
        self.held = Some(Held { tensors, spans });
        self.lengths = ranges.iter().map(|it| it.end).collect();
        Ok(())
    }

    /// Writes one new position of each sequence at `positions`, and attends with `query` over each sequence up to it.
    ///
    /// It uploads nothing and changes nothing on the host, so a [`Replay`](crate::Replay) can record it once for all tokens.
    /// [`lengths`](Self::lengths) follows it only by [`advance`](Self::advance). A position that is negative or past the capacity writes nothing.
    ///
    /// # Errors
    /// [`Error::Shape`] before the first `append` or unless there is one position, and otherwise as
    /// [`append`](Self::append) and [`attend`](Self::attend).
    pub fn attend_at(
        &mut self,
        positions: Tensor<1, Int>,
        [query, key, value]: [Tensor<4>; 3],
        options: AttentionModuleOptions,
    ) -> Result<Tensor<4>, Error> {
        let ([batch, _, added, _], [count]) = (key.dims(), positions.dims());
        if (added, count) != (1, batch) {
            return Err(refused(format!("{count} positions are given for {batch} sequences of {added} new ones")));
        }
        let held = self.held.as_ref().ok_or_else(|| refused("nothing has been appended".into()))?;
        let ones = Tensor::<2, Int>::ones([batch, 2], (&positions.device(), DType::I32));
        let spans = (ones + positions.reshape([batch, 1]).cast(DType::I32)).clamp_min(0).reshape([2 * batch]);
        let (tensors, own) = (held.tensors.clone(), held.spans.clone());
        let tensors = self.write(tensors, [key, value].map(Tensor::without_autodiff), &spans)?;
        let [keys, values] = self.held.insert(Held { tensors, spans: own }).tensors.clone();
        Attend::call(
            [query, keys, values],
            options,
            Extras { spans: Some(spans), window: self.window, ..Extras::default() },
        )
    }

    /// Counts `steps` more positions of each sequence as filled, after [`attend_at`](Self::attend_at) has written them.
    ///
    /// # Errors
    /// [`Error::Shape`] if a sequence would pass the capacity.
    pub fn advance(&mut self, steps: usize) -> Result<(), Error> {
        if let Some(held) = self.lengths.iter().find(|held| held.saturating_add(steps) > self.capacity) {
            return Err(self.no_room(*held, steps));
        }
        self.set_lengths(self.lengths.iter().map(|held| held + steps).collect());
        Ok(())
    }

    fn set_lengths(&mut self, lengths: Vec<usize>) {
        if let Some(held) = &mut self.held {
            held.spans = spans(lengths.iter().map(|length| [*length; 2]), &held.tensors[0]);
        }
        self.lengths = lengths;
    }

    fn no_room(&self, held: usize, count: usize) -> Error {
        refused(format!("a sequence of {held} positions has no room for {count} more, in a cache of {}", self.capacity))
    }

    /// `cached` with `new` where the spans say. Unless it fails, the cache then holds nothing.
    fn write(
        &mut self,
        cached: [Tensor<4>; 2],
        new: [Tensor<4>; 2],
        spans: &Tensor<1, Int>,
    ) -> Result<[Tensor<4>; 2], Error> {
        let floats = cached.into_iter().chain(new).map(Tensor::into_dispatch);
        let call = Call::new(Append {}, floats.chain([spans.clone().into_dispatch()]))?;
        // The call now holds the only references, so it writes in place.
        self.held = None;
        let mut results = call.results::<4>().into_iter().map(Tensor::from_dispatch);
        Ok([(); 2].map(|()| results.next().expect("it gives both")))
    }

    /// [`attention`](super::attention) of `query` on what each sequence holds. Under a causal mask, the queries are
    /// those of the last positions of the latest `append`, padding included.
    ///
    /// # Errors
    /// [`Error::Shape`] before the first `append`, and otherwise as [`try_attention`](super::try_attention).
    pub fn attend(&self, query: Tensor<4>, options: AttentionModuleOptions) -> Result<Tensor<4>, Error> {
        self.attend_with(query, options, Extras::default())
    }

    pub(crate) fn attend_with(
        &self,
        query: Tensor<4>,
        options: AttentionModuleOptions,
        extras: Extras,
    ) -> Result<Tensor<4>, Error> {
        let Held { tensors: [keys, values], spans } =
            self.held.clone().ok_or_else(|| refused("nothing has been appended".into()))?;
        Attend::call([query, keys, values], options, Extras { spans: Some(spans), window: self.window, ..extras })
    }

    /// Shortens each sequence to at most its entry of `lengths`, as after a rejected draft. A length of 0 frees a
    /// sequence for another text.
    ///
    /// # Errors
    /// [`Error::Shape`] unless there is a length for each sequence.
    pub fn truncate(&mut self, lengths: &[usize]) -> Result<(), Error> {
        if lengths.len() != self.lengths.len() {
            return Err(refused(format!("the lengths are {lengths:?}, for {} sequences", self.lengths.len())));
        }
        self.set_lengths(self.lengths.iter().zip(lengths).map(|(own, most)| *own.min(most)).collect());
        Ok(())
    }
}

impl Tensors for KvCache {
    fn visit_tensors(&mut self, visitor: &mut Visitor<'_>) {
        visitor.constant(&(self.capacity, self.window, &self.lengths, self.held.is_some()));
        if let Some(Held { tensors, spans }) = &mut self.held {
            tensors.visit_tensors(visitor);
            spans.visit_tensors(visitor);
        }
    }
}

fn refused(cause: String) -> Error {
    Error::Shape { operation: "KvCache", cause }
}

fn spans(each: impl Iterator<Item = [usize; 2]>, like: &Tensor<4>) -> Tensor<1, Int> {
    let words: Vec<i32> = each.flatten().map(|it| it as i32).collect();
    let shape = [words.len()];
    Tensor::from_data(TensorData::new(words, shape), (&like.device(), DType::I32))
}

/// Takes the cached keys and values, the new ones, and the spans. It gives the cached ones again.
#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "op")]
pub(super) struct Append {}

impl Op for Append {
    fn name(&self) -> &'static str {
        "KvCache"
    }

    fn check(&self, inputs: &mut Check<'_>) -> Result<Outline, Error> {
        let cached = [inputs.of_rank(4, "the cache of keys")?, inputs.of_rank(4, "the cache of values")?];
        let new = [inputs.of_rank(4, "keys")?, inputs.of_rank(4, "values")?];
        for [keys, values] in [&new, &cached] {
            inputs.require(
                keys.shape[..3] == values.shape[..3],
                "the batches, heads or lengths differ",
                keys,
                values,
            )?;
        }
        for (cached, new) in cached.iter().zip(&new) {
            let fits = [0, 1, 3].into_iter().all(|dim| cached.shape[dim] == new.shape[dim]);
            inputs.require(fits, "the batches, heads or sizes differ", cached, new)?;
        }
        let (spans, shape) = (inputs.indices("spans")?, cached[0].shape);
        inputs.require(spans.shape == [2 * shape[0]], "each sequence takes two spans", &cached[0], &spans)?;
        let space = Space { batch: shape[0] * shape[1], m: shape[2], n: shape[3].max(cached[1].shape[3]), k: 0 };
        Ok(Outline { results: cached.iter().map(|it| it.spec()).collect(), intermediates: Vec::new(), space })
    }

    fn forward(&self, tuner: &Tuner, mut inputs: Vec<CubeTensor>, _: bool) -> Result<Vec<CubeTensor>, Reason> {
        let (spans, new) = (dense(inputs.remove(4)), inputs.split_off(2));
        let own = |it: CubeTensor| match it.handle.can_mut() && it.is_nonoverlapping() {
            true => it,
            false => compact(&dense(it), 1),
        };
        let cached: Vec<CubeTensor> = inputs.into_iter().map(own).collect();
        let pairs = [0, 1].map(|nth| (heads(&cached[nth]), heads(&new[nth]), new[nth].meta.shape().dims()));
        append(
            tuner,
            pairs.each_ref().map(|(cached, new, shape)| (cached, new, *shape)),
            cached[0].meta.shape()[2],
            &spans.handle,
        )?;
        Ok(cached)
    }

    fn compose<const D: usize>(&self, inputs: Vec<DispatchTensor>) -> Vec<DispatchTensor> {
        let spans = Tensor::<1, Int>::from_dispatch(inputs[4].clone());
        let mut cached: Vec<Tensor<4>> = inputs.into_iter().take(4).map(Tensor::from_dispatch).collect();
        let new = cached.split_off(2);
        let write = |(cached, new): (Tensor<4>, Tensor<4>)| {
            let (shape @ [batch, _, capacity, _], added) = (cached.dims(), new.dims()[2] as i64);
            if new.shape().num_elements() == 0 {
                return cached;
            }
            let positions = Tensor::<1, Int>::arange(0..capacity as i64, &new.device()).reshape([1, 1, capacity, 1]);
            let spans = spans.clone().cast(positions.dtype()).reshape([batch, 1, 1, 2]);
            let among_new = positions.clone() - spans.clone().narrow(3, 1, 1) + added;
            let is_new = among_new.clone().greater_equal_scalar(0).bool_and(positions.lower(spans.narrow(3, 0, 1)));
            cached.mask_where(is_new.expand(shape), new.gather(2, among_new.clamp(0, added - 1).expand(shape)))
        };
        cached.into_iter().zip(new).map(write).map(Tensor::into_dispatch).collect()
    }
}
