//! Everything that a program can see, on a real device. One binary, since each is a long link.

mod bad_requests;
#[path = "../../examples/cnn/mod.rs"]
mod cnn;
mod command_lines;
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
#[path = "../../examples/gpt2/finetune.rs"]
mod finetune;
mod finetune_runs;
#[path = "../../examples/flags/mod.rs"]
mod flags;
#[path = "../../examples/footprint/mod.rs"]
mod footprint;
mod fused_ops;
#[path = "../../examples/gpt/mod.rs"]
mod gpt;
mod gpt2;
mod half_precision;
mod hard_cases;
mod install;
#[path = "../../examples/learner/mod.rs"]
mod learner;
mod learner_runs;
mod learning;
mod limits;
mod losses;
mod machinery;
mod model_files;
mod modules;
mod packed_weights;
mod picture_folders;
#[path = "../../examples/pictures/mod.rs"]
mod pictures;
#[path = "../../examples/trainer/plot_file.rs"]
mod plot_file;
mod process;
mod public_api;
mod random_programs;
mod reductions;
mod reference;
mod remote;
#[path = "../../examples/runs/mod.rs"]
mod runs;
#[path = "../../examples/server.rs"]
#[allow(dead_code, clippy::duplicate_mod, reason = "the example as it is, with its own `main` and modules")]
mod server;
mod server_tokens;
mod shape_lists;
#[path = "../../examples/shapes/mod.rs"]
mod shapes;
mod support;
#[path = "../../examples/text/mod.rs"]
mod text;
mod threads;
mod training;
mod tuning;
#[path = "../../examples/tuning_checks/mod.rs"]
mod tuning_checks;
mod twin;
mod vision;
