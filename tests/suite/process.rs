//! Runs a test's body in a process of its own. Burn's fusers, the configuration and the report are
//! all process-wide, and a hang must fail rather than wait.

mod warm_stores;

use std::cell::Cell;
use std::fs::{self, File};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use tempfile::TempDir;
use wait_timeout::ChildExt;

use self::warm_stores::WarmStore;

const ROLE: &str = "BURN_TILE_TEST_ROLE";
/// Begins the role of a child of [`isolated`], which ends in the number of the call that the child stands for.
const NTH_BODY: &str = "body ";
const ANSWER_PATH: &str = "BURN_TILE_TEST_ANSWER";
/// Gives a child that runs on `BURN_DEVICE=wgpu` no more than WebGPU guarantees.
#[cfg(feature = "wgpu")]
const WEBGPU_LIMITS: &str = "BURN_TILE_TEST_WEBGPU";
const LIMIT: Duration = Duration::from_secs(420);
/// The modules whose children of [`isolated`] get an empty store. They test start-up, tuning or the store itself, or
/// run a user's own kernels, which CubeCL's cache may confuse.
const COLD_MODULES: [&str; 6] = ["custom_kernels", "first_calls", "install", "kernel_cache", "shape_lists", "tuning"];

pub type Variables<'a> = &'a [(&'a str, &'a str)];

/// Tile kernels and the model's picks, so that a test waits for no tuning.
pub const FORCED: Variables<'static> = &[("BURN_TILE", "force"), ("BURN_TILE_TUNE", "off")];
/// Tile kernels, timed at first sight.
pub const TUNED: Variables<'static> = &[FORCED[0], ("BURN_TILE_TUNE", "full")];
/// The same as [`FORCED`] on CUDA, whatever the default device is.
#[cfg(feature = "cuda")]
pub const ON_CUDA: Variables<'static> = &[FORCED[0], FORCED[1], ("BURN_DEVICE", "cuda")];
/// The default mode, on a device with no more than WebGPU guarantees.
#[cfg(feature = "wgpu")]
pub const WEBGPU: Variables<'static> = &[("BURN_DEVICE", "wgpu"), (WEBGPU_LIMITS, "1"), ("BURN_TILE_TUNE", "off")];
/// Lavapipe as users have it, with LLVM's optimiser, for a test that runs its kernels at length.
pub const OPTIMISED: (&str, &str) = ("GALLIVM_PERF", "");

/// Like [`isolated`], with `burn_tile::install()` done and the cache of compiled kernels on.
pub fn installed(variables: Variables<'_>, body: impl FnOnce()) {
    isolated(variables, || {
        burn_tile::cache_kernels();
        burn_tile::install().unwrap();
        body();
    });
}

/// Runs `body` in a new process, whose cache is [warm](Cache::warm) unless the test is in one of [`COLD_MODULES`].
///
/// The child runs the calling test from its start, and passes over the test's earlier calls of this function.
pub fn isolated(variables: Variables<'_>, body: impl FnOnce()) {
    thread_local!(static CALLS: Cell<usize> = const { Cell::new(0) });
    let role = format!("{NTH_BODY}{}", CALLS.replace(CALLS.get() + 1));
    match std::env::var(ROLE) {
        Err(_) => {
            let is_cold = std::thread::current().name().unwrap().split("::").any(|it| COLD_MODULES.contains(&it));
            if is_cold { Cache::new() } else { Cache::warm() }.run(&role, variables);
        }
        Ok(own) if own == role => answer_and_exit(|| {
            body();
            String::new()
        }),
        Ok(own) => assert!(own.starts_with(NTH_BODY), "a test cannot use both `isolated` and `as_child`"),
    }
}

/// In a child, runs `body` on the child's role, leaves its answer for the parent, and exits.
pub fn as_child(body: impl FnOnce(&str) -> String) {
    if let Ok(role) = std::env::var(ROLE) {
        assert!(!role.starts_with(NTH_BODY), "a test cannot use both `isolated` and `as_child`");
        answer_and_exit(|| body(&role));
    }
}

fn answer_and_exit(answer: impl FnOnce() -> String) -> ! {
    env_logger::Builder::from_env(env_logger::Env::default().default_filter_or("burn_tile=info")).init();
    #[cfg(feature = "wgpu")]
    if std::env::var_os(WEBGPU_LIMITS).is_some() {
        crate::webgpu::device::register();
    }
    fs::write(std::env::var(ANSWER_PATH).unwrap(), answer()).unwrap();
    std::process::exit(0)
}

pub struct Outcome {
    pub answer: String,
    pub log: String,
}

/// A folder in which children run, and the store that CubeCL keeps for them.
pub struct Cache {
    folder: TempDir,
    warm_store: Option<WarmStore>,
}

impl Cache {
    /// The store starts empty, in the folder's `store`.
    pub fn new() -> Self {
        let folder = TempDir::new().unwrap();
        fs::write(folder.path().join("cubecl.toml"), "[environment]\npath = { directory = \"store\" }\n").unwrap();
        Self { folder, warm_store: None }
    }

    /// The store starts with the kernels that other tests have compiled, and with nothing that they tuned or checked.
    pub fn warm() -> Self {
        let (folder, warm_store) = (TempDir::new().unwrap(), WarmStore::take());
        let store = warm_store.as_ref().map_or("store".as_ref(), WarmStore::folder);
        let settings = format!("environment.path.directory = {store:?}\ncompilation.cache = true\n");
        fs::write(folder.path().join("cubecl.toml"), settings).unwrap();
        Self { folder, warm_store }
    }

    pub fn path(&self) -> &Path {
        self.folder.path()
    }

    /// Runs the calling test again as a child. Call it from the test's own thread, or one of its name.
    pub fn run(&self, role: &str, variables: Variables<'_>) -> Outcome {
        self.wait_for(this_test(), role, variables).unwrap_or_else(|failure| panic!("{failure}"))
    }

    /// Like [`Self::run`], for a child that has itself killed.
    pub fn run_until_killed(&self, role: &str, variables: Variables<'_>) {
        let failure = self.wait_for(this_test(), role, variables).err().expect("the child ran to its end");
        assert!(failure.contains("SIGKILL"), "{failure}");
    }

    /// Like [`Self::run`], in a terminal from util-linux's `script`. The log is what was drawn.
    pub fn run_in_terminal(&self, variables: Variables<'_>) -> Outcome {
        let mut command = Command::new("script");
        command.args(["-qec", r#"stty rows 40 cols 120 && "$PROGRAM" "$TEST" --exact --nocapture"#, "/dev/null"]);
        command.env("PROGRAM", std::env::current_exe().unwrap()).env("TEST", std::thread::current().name().unwrap());
        command.env("SHELL", "/bin/sh").stdin(Stdio::piped());
        self.wait_for(command, "", variables).unwrap_or_else(|failure| panic!("{failure}"))
    }

    fn wait_for(&self, mut command: Command, role: &str, variables: Variables<'_>) -> Result<Outcome, String> {
        let own = TempDir::new().unwrap();
        let (log, answer) = (own.path().join("log"), own.path().join("answer"));
        let output = File::create(&log).unwrap();
        command.current_dir(self.path());
        for inherited in ["BURN_TILE", "BURN_TILE_TUNE", "BURN_TILE_DETERMINISM", "RUST_LOG"] {
            command.env_remove(inherited);
        }
        command.env(ROLE, role).env(ANSWER_PATH, &answer).envs(variables.iter().copied());
        let mut child = command.stdout(output.try_clone().unwrap()).stderr(output).spawn().unwrap();
        // Waiting would close it, which a terminal takes for a key.
        let _input = child.stdin.take();
        let is_late = child.wait_timeout(LIMIT).unwrap().is_none();
        if is_late {
            child.kill().unwrap();
        }
        let status = child.wait().unwrap();
        let log = fs::read_to_string(log).unwrap();
        // Only a body that ran to its end leaves an answer.
        match fs::read_to_string(answer) {
            Ok(answer) if status.success() => Ok(Outcome { answer, log }),
            _ if is_late => Err(format!("the child `{role}` ran past {LIMIT:?}:\n{log}")),
            _ => Err(format!("the child `{role}` failed ({status}):\n{log}")),
        }
    }
}

impl Drop for Cache {
    fn drop(&mut self) {
        // A child that failed may have left its store in any state, so that store is not used again.
        if let Some(store) = self.warm_store.take().filter(|_| !std::thread::panicking()) {
            store.hand_back();
        }
    }
}

fn this_test() -> Command {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args([std::thread::current().name().unwrap(), "--exact", "--nocapture"]);
    command
}

#[test]
fn each_call_in_a_test_runs_its_own_body() {
    const CALL: &str = "BURN_TILE_TEST_CALL";
    isolated(&[(CALL, "first")], || assert_eq!(std::env::var(CALL).unwrap(), "first"));
    isolated(&[(CALL, "second")], || assert_eq!(std::env::var(CALL).unwrap(), "second"));
}
