//! A kernel in executable form, and its launch.

mod build;
mod flow;
mod launch;
mod paths;
mod scheduler;
mod temporaries;
#[cfg(test)]
mod tests;

use std::ops::Range;
use std::sync::Arc;

pub use build::build;
pub use launch::{Geometry, Launch};

use crate::isa::{Layout, Operation};
use crate::machine::{Predicate, Register};

pub struct Kernel {
    pub name: String,
    /// The module's text, from which findings quote.
    text: Arc<str>,
    steps: Vec<Step>,
    layout: Layout,
    pub parameters: Vec<Range<usize>>,
    local_bytes: usize,
    pub static_shared_bytes: usize,
    most_threads: Option<u32>,
    required_block: Option<[u32; 3]>,
}

/// A decoded instruction.
struct Step {
    guard: Predicate,
    action: Action,
    line: u32,
    cost: u32,
    position: flow::Position,
}

enum Action {
    Run(Operation),
    Branch(usize),
    /// Each lane goes to the step that its register picks.
    Switch(Register, Vec<usize>),
    Exit,
}

/// A line of PTX, for a message.
pub fn quote(text: &str, line: u32) -> String {
    let words = text.lines().nth((line as usize).wrapping_sub(1)).unwrap_or("ret;").split_whitespace();
    let mut quoted = words.collect::<Vec<_>>().join(" ");
    if quoted.len() > 120 {
        quoted = quoted.chars().take(120).chain("...".chars()).collect();
    }
    format!("line {line}: {quoted}")
}
