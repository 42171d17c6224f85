//! Any launch as a GPU's compiler gets it, with no GPU. `scripts/dev/machine-code.sh` asks, and assembles the answers.

mod devices;
#[cfg(cubecl_llvm)]
mod llvm;
mod mock;
mod radv;

use std::collections::HashMap;
use std::fs;
use std::path::PathBuf;

use burn::backend::DType;
use serde::Deserialize;

use self::devices::Target;
pub use self::mock::take_launches;
use crate::bridge::Choice;
use crate::ops::table::{self, bare::Bare, bare::BareSample};
use crate::testing::CudaCompiler;
use crate::tile::{Hardware, Plan};
use crate::tune::Tuner;

#[derive(Deserialize)]
struct Request {
    target: Target,
    jobs: Vec<Job>,
}

#[derive(Deserialize)]
struct Job {
    folder: PathBuf,
    op: String,
    dtype: String,
    extents: [usize; 3],
    layout: String,
    plan: Option<Plan>,
}

fn samples() -> impl Iterator<Item = &'static BareSample> {
    table::entries().flat_map(|entry| entry.bare)
}

impl Job {
    fn run(&self, tuner: &Tuner) {
        let dtype = [DType::F32, DType::F16, DType::BF16].into_iter().find(|it| it.name() == self.dtype).unwrap();
        let ([m, n, k], choice) = (self.extents, self.plan.map_or(Choice::Tile, Choice::Pinned));
        let sample = samples().find(|it| it.name == self.op).expect("the script takes only the names that are listed");
        (sample.launch)(&Bare { tuner, dtype, layout: &self.layout, choice }, [1, m, k, n]);
    }
}

/// The file through which the script and a test talk.
fn message_path() -> PathBuf {
    std::env::var_os("BURN_TILE_MACHINE_CODE").expect("the script names a file").into()
}

#[test]
#[ignore = "a part of scripts/dev/machine-code.sh"]
fn list() {
    let problems: Vec<_> = samples().map(|it| (it.name, it.checked)).collect();
    fs::write(message_path(), serde_json::to_vec(&problems).unwrap()).unwrap();
}

#[test]
#[ignore = "a part of scripts/dev/machine-code.sh"]
fn export() {
    let request: Request = serde_json::from_slice(&fs::read(message_path()).unwrap()).unwrap();
    let tuner = Tuner::of(&mock::client(request.target));
    tuner.assume_checks_pass();
    let mut compiled = HashMap::new();
    for job in request.jobs {
        let before = crate::report().rows().to_vec();
        job.run(&tuner);
        let mut launches = Vec::new();
        for (nth, (kernel, cubes)) in take_launches(&tuner.client).into_iter().enumerate() {
            let (name, threads, (code, shared)) = compiled.entry(kernel.id()).or_insert_with(|| {
                let definition = cubecl::define_kernel(&*kernel).unwrap();
                let (name, threads) =
                    (definition.settings.kernel_name.clone(), definition.settings.cube_dim.num_elems());
                (name, threads, devices::compile(request.target, definition))
            });
            fs::write(job.folder.join(format!("{nth}.source")), code).unwrap();
            launches.push(serde_json::json!({ "kernel": name, "cubes": cubes, "threads": threads, "shared": shared }));
        }
        let rows: Vec<_> = crate::report().rows().iter().filter(|it| !before.contains(it)).cloned().collect();
        let answer = serde_json::json!({ "launches": launches, "rows": rows });
        fs::write(job.folder.join("launches.json"), answer.to_string()).unwrap();
    }
}

#[test]
fn the_planned_h100_is_the_one_that_cubecl_describes() {
    let name = Hardware::h100(CudaCompiler::Cpp).name;
    let described = |target| Hardware { name: name.clone(), ..Hardware::of(&devices::properties(target)) };
    assert_eq!(described(Target::Cpp), Hardware::h100(CudaCompiler::Cpp));
    #[cfg(cubecl_llvm)]
    assert_eq!(described(Target::Llvm), Hardware::h100(CudaCompiler::Llvm));
}
