//! Everything that a program can see, on a real device. One binary, since each is a long link.

#[path = "../../examples/corpus/mod.rs"]
mod corpus;
mod custom_ops;
mod determinism;
mod drop_in;
mod epilogues;
mod fused_ops;
#[path = "../../examples/gpt/mod.rs"]
mod gpt;
mod half_precision;
mod hard_cases;
mod install;
mod losses;
mod modules;
mod process;
mod random_programs;
mod reductions;
mod reference;
mod shape_lists;
#[path = "../../examples/shapes/mod.rs"]
mod shapes;
mod support;
mod training;
mod tuning;
mod twin;
