//! A CUDA driver that interprets PTX, and checks it as NVIDIA's sanitizer does. `scripts/dev/software-cuda.sh` runs a
//! command on it.
//!
//! Each module uses only those below it in this table.
//!
//! | module | job |
//! | --- | --- |
//! | `api` | the C entry points of `libcuda`, `libnccl` and `libnvrtc` |
//! | `driver` | contexts, streams, graphs and collectives |
//! | `compiler` | calls the real NVRTC, and keeps its results |
//! | `kernel` | builds a kernel, and schedules the warps of a launch |
//! | `isa` | turns each instruction into a closure over a whole warp |
//! | `machine` | the registers, memories and barriers that instructions act on, with their checks |
//! | `ptx` | reads PTX, and resolves its names |
//! | `number` | floating-point formats and their rounding |

mod api;
mod card;
mod compiler;
mod driver;
mod finding;
mod isa;
mod kernel;
mod machine;
mod number;
mod ptx;
mod settings;
mod status;
