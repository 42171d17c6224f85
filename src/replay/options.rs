//! The options of the custom ops that a closure calls, such as a norm's epsilon. Burn's queue does not show them.

use std::cell::RefCell;
use std::fmt::Debug;

thread_local! {
    static NOTED: RefCell<Option<Vec<String>>> = const { RefCell::new(None) };
}

pub fn note_options(op: &impl Debug) {
    NOTED.with_borrow_mut(|noted| noted.iter_mut().for_each(|it| it.push(format!("{op:?}"))));
}

/// Whether this thread is inside [`noting`].
pub fn is_noting() -> bool {
    NOTED.with_borrow(Option::is_some)
}

/// The result of `run`, which must not unwind, and the ops that it called.
pub fn noting<R>(run: impl FnOnce() -> R) -> (R, Vec<String>) {
    NOTED.set(Some(Vec::new()));
    (run(), NOTED.take().unwrap_or_default())
}
