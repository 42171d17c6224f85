//! Element-wise operations before or after a tile kernel's own work, traced by Burn's engine and run in the same launch.

mod binder;
mod epilogue;
mod prologue;
mod sink;

#[cfg(test)]
pub use epilogue::sample;
pub use epilogue::{Epilogue, Tracer};
pub use prologue::{Prologue, PrologueTracer, Traced};
