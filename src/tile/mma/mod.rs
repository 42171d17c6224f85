//! Sums in registers and in matrix fragments, and the mainloop that feeds them.

mod custom;
mod fragments;
mod mainloop;
mod plane_writer;
mod registers;

pub use custom::*;
pub use fragments::*;
pub use mainloop::*;
pub use plane_writer::*;
pub use registers::*;
