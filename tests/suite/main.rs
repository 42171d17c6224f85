//! Everything that a program can see, on a real device. One binary, since each is a long link.

mod attention;
mod bad_requests;
#[path = "../../examples/embed/engine/mod.rs"]
#[allow(dead_code, reason = "only the example has a command line")]
mod bert;
#[path = "../../examples/common/bits.rs"]
mod bits;
mod channel_norms;
#[path = "../../examples/common/cnn.rs"]
mod cnn;
mod command_lines;
mod convolutions;
#[path = "../../examples/common/corpus.rs"]
mod corpus;
#[path = "../../examples/custom_kernel.rs"]
mod custom_kernel;
mod custom_kernels;
mod custom_ops;
mod determinism;
#[path = "../../examples/common/devices/mod.rs"]
#[allow(dead_code, reason = "the tests have no command line")]
mod devices;
mod docs;
#[path = "../../examples/doctor.rs"]
#[allow(dead_code, clippy::duplicate_mod, reason = "the example as it is, with its own `main` and modules")]
mod doctor;
mod drop_in;
mod encoders;
#[path = "../../examples/gpt2/engine/mod.rs"]
#[allow(dead_code, reason = "the tests print no text")]
mod engine;
mod epilogues;
mod experts;
mod families;
mod faults;
#[path = "../../examples/gpt2/finetune.rs"]
mod finetune;
mod finetune_runs;
mod first_calls;
#[path = "../../examples/common/flags.rs"]
mod flags;
#[path = "../../examples/common/footprint/mod.rs"]
mod footprint;
mod fused_ops;
#[path = "../../examples/common/gpt/mod.rs"]
mod gpt;
mod gpt2;
#[path = "../../examples/common/greedy.rs"]
mod greedy;
mod half_precision;
mod hard_cases;
#[path = "../../examples/common/hub.rs"]
mod hub;
mod install;
mod kernel_cache;
#[path = "../../examples/common/learner/mod.rs"]
mod learner;
mod learner_runs;
mod learning;
mod limits;
mod llama;
#[path = "../../examples/llama/engine/mod.rs"]
#[allow(dead_code, reason = "the tests have no command line")]
mod llama_engine;
mod losses;
mod machinery;
#[path = "../../examples/common/mixed.rs"]
mod mixed;
mod mixed_precision;
mod model_files;
mod modules;
mod our_layouts;
mod packed_weights;
mod patterns;
mod picture_folders;
#[path = "../../examples/common/pictures/mod.rs"]
mod pictures;
#[path = "../../examples/common/trainer/plot_file.rs"]
mod plot_file;
mod process;
mod quantized;
mod random_programs;
mod reductions;
mod reference;
mod remote;
#[path = "../../examples/common/runs/mod.rs"]
mod runs;
mod scatters;
mod self_checks;
#[path = "../../examples/server.rs"]
#[allow(dead_code, clippy::duplicate_mod, reason = "the example as it is, with its own `main` and modules")]
mod server;
mod server_tokens;
mod shape_lists;
#[path = "../../examples/common/shapes/mod.rs"]
mod shapes;
mod showing;
mod support;
#[path = "../../examples/common/text.rs"]
mod text;
mod threads;
mod top_k;
mod training;
mod tuning;
#[path = "../../examples/common/tuning_checks.rs"]
mod tuning_checks;
mod twin;
mod vision;
#[cfg(feature = "wgpu")]
mod webgpu;
