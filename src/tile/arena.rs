//! Several inputs in one binding, for a kernel that reads more buffers than its device can bind.

use cubecl::prelude::*;
use cubecl::server::Handle;

use crate::tile::executor::{Executor, flat_index, launch};
use crate::tile::layout::{Optional, OptionalLaunch, ReadOnly, words};
use crate::tile::plan::Refusal;

/// Copies of whole buffers, with a word for each element: a float as f32, and any other as u32.
///
/// A kernel takes the [arena](Self::argument) as its first buffer, of which its [`WordInput`] are then aliases.
#[derive(Default)]
pub struct Arena {
    buffer: Option<Handle>,
    /// Each original, with the word at which its copy starts.
    copies: Vec<(Handle, usize)>,
}

impl Arena {
    pub fn of(executor: &Executor, inputs: &[(&Handle, ElemType)]) -> Result<Self, Refusal> {
        let alignment = (executor.client.properties().memory.alignment as usize).div_ceil(size_of::<u32>());
        let cells = |(input, stored): &(&Handle, ElemType)| input.size_in_used() as usize / stored.size();
        let length = inputs.iter().fold(0usize, |all, it| all.saturating_add(cells(it).next_multiple_of(alignment)));
        let most = executor.hardware.max_buffer_bytes / size_of::<u32>();
        Refusal::unless_within("elements in the inputs that share a binding", length, most.min(i32::MAX as usize))?;

        let (buffer, mut copies, mut start) =
            ((executor.allocator)(&executor.client, 4 * length.max(1)), Vec::new(), 0);
        for it @ (input, stored) in inputs {
            // Each copy binds its own stretch, so that none clears the error that another's input left.
            let own = buffer.clone().offset_start(4 * start as u64).offset_end(4 * (length - start - cells(it)) as u64);
            // SAFETY: both buffers have this many elements, and the kernel stops there.
            unsafe {
                let source = BufferArg::from_raw_parts((*input).clone(), cells(it));
                launch!(
                    executor.flat(cells(it)),
                    copy_as_words(source, words(&own), cells(it), stored.is_float(), *stored)
                );
            }
            copies.push(((*input).clone(), start));
            start += cells(it).next_multiple_of(alignment);
        }
        Ok(Self { buffer: Some(buffer), copies })
    }

    pub fn argument(&self) -> OptionalLaunch<Box<[u32]>> {
        self.buffer.as_ref().map(words).into()
    }

    pub fn bindings_saved(&self) -> usize {
        self.copies.len().saturating_sub(1)
    }

    /// The copy of `input`, if there is one.
    pub fn copy(&self, input: &Handle) -> Option<WordInputLaunch> {
        let length = words(self.buffer.as_ref()?).len();
        Some(WordInputLaunch::new(BufferArg::alias(0, length), Some(self.start(input)?).into()))
    }

    /// The copy of a buffer of words, or else itself.
    pub fn words(&self, input: &Handle) -> WordInputLaunch {
        self.copy(input).unwrap_or_else(|| WordInputLaunch::new(words(input), None.into()))
    }

    fn start(&self, input: &Handle) -> Option<usize> {
        self.copies.iter().find(|(it, _)| is_same_memory(it, input)).map(|it| it.1)
    }
}

pub fn is_same_memory(first: &Handle, other: &Handle) -> bool {
    let place = |it: &Handle| (it.stream, it.memory.descriptor().id, it.offset_start, it.offset_end);
    place(first) == place(other)
}

/// An input of 32-bit words, in a buffer of its own or in an [`Arena`].
#[derive(CubeType, CubeLaunch)]
pub struct WordInput {
    buffer: ReadOnly<Box<[u32]>>,
    start: Optional<usize>,
}

#[cube]
impl WordInput {
    pub fn at(&self, index: usize) -> u32 {
        if comptime![self.start.is_some] {
            self.buffer.inner[self.start.value.unwrap() + index]
        } else {
            self.buffer.inner[index]
        }
    }
}

#[cube(launch, launch_unchecked)]
fn copy_as_words<E: Numeric>(
    source: &[E],
    target: &mut [u32],
    count: usize,
    #[comptime] is_float: bool,
    #[define(E)] _type: ElemType,
) {
    let index = flat_index();
    if index < count {
        target[index] =
            if is_float { u32::reinterpret(f32::cast_from(source[index])) } else { u32::cast_from(source[index]) };
    }
}
