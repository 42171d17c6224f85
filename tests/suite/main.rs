//! Everything that a program can see, on a real device. One binary, since each is a long link.

mod bad_requests;
#[path = "../../examples/cnn/mod.rs"]
mod cnn;
mod convolutions;
#[path = "../../examples/corpus/mod.rs"]
mod corpus;
#[path = "../../examples/custom_kernel.rs"]
mod custom_kernel;
mod custom_kernels;
mod custom_ops;
mod determinism;
#[path = "../../examples/devices/mod.rs"]
#[allow(dead_code, reason = "the tests have no command line")]
mod devices;
mod drop_in;
#[path = "../../examples/gpt2/engine/mod.rs"]
#[allow(dead_code, reason = "the tests print no text")]
mod engine;
mod epilogues;
mod families;
mod faults;
mod fused_ops;
#[path = "../../examples/gpt/mod.rs"]
mod gpt;
mod gpt2;
mod half_precision;
mod hard_cases;
mod install;
#[path = "../../examples/learner/mod.rs"]
mod learner;
mod learning;
mod limits;
mod losses;
mod machinery;
mod modules;
mod packed_weights;
mod picture_folders;
#[path = "../../examples/pictures/mod.rs"]
mod pictures;
mod process;
mod public_api;
mod random_programs;
mod reductions;
mod reference;
mod remote;
#[path = "../../examples/server.rs"]
#[allow(dead_code, clippy::duplicate_mod, reason = "the example as it is, with its own `main` and modules")]
mod server;
mod server_tokens;
mod shape_lists;
#[path = "../../examples/shapes/mod.rs"]
mod shapes;
mod support;
mod threads;
mod training;
mod tuning;
#[path = "../../examples/tuning_checks/mod.rs"]
mod tuning_checks;
mod twin;
mod vision;
