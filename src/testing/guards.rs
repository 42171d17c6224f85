//! Buffers that start as NaN, with guard cells on both sides that no kernel may change.

use std::cell::RefCell;

use cubecl::prelude::*;
use cubecl::server::Handle;

/// A multiple of every device's alignment for a binding.
const GUARD_BYTES: usize = 1024;
/// NaN in f32, f16 and bf16, so that a stray load shows too. Its payload tells it from a computed one.
const POISON: [u8; 2] = [0xc5, 0x7f];

thread_local! {
    static WATCHED: RefCell<Option<Vec<Handle>>> = const { RefCell::new(None) };
}

/// Runs `work` and then checks the guards of every buffer that it was given.
pub fn watching<T>(client: &Client, work: impl FnOnce() -> T) -> T {
    WATCHED.set(Some(Vec::new()));
    let result = work();
    let buffers = WATCHED.take().unwrap();
    assert!(!buffers.is_empty(), "no buffer was guarded");
    for (nth, buffer) in buffers.into_iter().enumerate() {
        let bytes = client.read_one(buffer).unwrap();
        let guards = [&bytes[..GUARD_BYTES], &bytes[bytes.len() - GUARD_BYTES..]];
        assert!(guards.iter().all(|it| **it == poison(GUARD_BYTES)), "a kernel wrote outside buffer {nth}");
    }
    result
}

/// A buffer of these bytes, in whole words, between guards.
pub fn guarded(client: &Client, bytes: &[u8]) -> Handle {
    let whole = [&poison(GUARD_BYTES), bytes, &poison(GUARD_BYTES + bytes.len() % 4)].concat();
    let buffer = client.create_from_slice(&whole);
    WATCHED.with_borrow_mut(|watched| watched.iter_mut().for_each(|all| all.push(buffer.clone())));
    buffer.offset_start(GUARD_BYTES as u64).offset_end(GUARD_BYTES as u64)
}

pub fn poisoned(client: &Client, bytes: usize) -> Handle {
    guarded(client, &poison(bytes))
}

fn poison(bytes: usize) -> Vec<u8> {
    POISON.repeat(bytes / POISON.len())
}
