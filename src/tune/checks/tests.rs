use std::process::Command;

use cubecl::prelude::*;

use super::{Checks, Verdict};
use crate::signature::Signature;
use crate::testing::cuda;
use crate::tile::{Element, Executor, Hardware, Path, Plan, Readback, Refusal, launch};
use crate::tune::Family;
use crate::tune::cost::Demand;

const IS_CHILD: &str = "BURN_TILE_TEST_CHILD";

/// A family whose self-check ends the context.
struct Fatal;

#[cube(launch, launch_unchecked)]
fn fault(result: &mut [f32]) {
    result[0] = 0.0;
    gpu_asm!("trap;");
}

impl Family for Fatal {
    fn kernels(&self, _: &Signature, _: &Hardware) -> Vec<(Plan, Demand)> {
        Vec::new()
    }

    fn batch_invariant(&self, _: &Signature, _: &Hardware) -> Vec<(Plan, Demand)> {
        Vec::new()
    }

    fn check(&self, _: &Plan, _: &Hardware) -> Result<(), Refusal> {
        Ok(())
    }

    fn runs_untimed(&self, _: &Plan) -> bool {
        true
    }

    fn self_check(&self, executor: &Executor, _: Path) -> Result<Readback<()>, Refusal> {
        let result = executor.rows(1, 1, Element::F32);
        // SAFETY: one unit writes the one cell.
        unsafe { launch!((executor, 1, 1), fault(result.argument())) };
        let result = executor.read(result.buffer);
        Ok(Box::pin(async { result.await.map(drop) }))
    }
}

#[test]
fn a_check_that_loses_the_device_is_not_run_again() {
    if std::env::var_os(IS_CHILD).is_some() {
        let executor = cuda();
        let Verdict::Failed(refusal) = Checks::new(&executor).verdict(&executor, &Fatal, executor.hardware.paths()[0])
        else {
            panic!("the check did not fail")
        };
        return println!("{refusal}; lost: {}", super::is_lost(&executor));
    }
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("cubecl.toml"), "environment.path.directory = \"store\"").unwrap();
    let run = || {
        let mut child = Command::new(std::env::current_exe().unwrap());
        child.args([std::thread::current().name().unwrap(), "--exact", "--nocapture"]).env(IS_CHILD, "1");
        String::from_utf8(child.current_dir(&folder).output().unwrap().stdout).unwrap()
    };
    let [first, second] = [run(), run()];
    assert!(first.contains("later runs will not try it") && first.contains("lost: true"), "{first}");
    assert!(second.contains("in an earlier run") && second.contains("lost: false"), "{second}");
}
