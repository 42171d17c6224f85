//! What the training examples share: the loop with its progress bar, `--compare` and `--profile`.

pub(crate) mod plot;
pub mod plot_file;

use std::fs;
use std::io::{Read, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use burn::tensor::Device;
use indicatif::{ProgressBar, ProgressStyle};
use serde::{Deserialize, Serialize};

use crate::exit_code;

#[derive(clap::Args)]
pub struct Trainer {
    /// Train on stock Burn and then on the plugin, from one seed, and draw loss and step time
    #[arg(long, value_name = "SVG", num_args = 0..=1, default_missing_value = "compare.svg")]
    compare: Option<PathBuf>,
    /// Time each launch of the last step, print where the time went, and write a trace that Perfetto opens
    #[arg(long, value_name = "JSON", num_args = 0..=1, default_missing_value = "profile.json")]
    #[arg(conflicts_with = "compare")]
    profile: Option<PathBuf>,
    /// Marks one side of a comparison, which leaves its curve here.
    #[arg(long, hide = true)]
    curve: Option<PathBuf>,
}

#[derive(Serialize, Deserialize)]
struct Curve {
    device: String,
    losses: Vec<f64>,
    seconds: Vec<f64>,
}

impl Trainer {
    /// Runs `program`, or for a comparison the whole executable twice, since a process is either stock or plugin.
    pub fn main(&self, program: impl FnOnce() -> Result<()>) -> ExitCode {
        env_logger::init();
        exit_code(match (&self.compare, &self.curve) {
            (Some(path), None) => compare(path),
            _ => program(),
        })
    }

    pub fn compares(&self) -> bool {
        self.compare.is_some()
    }

    pub fn profiles(&self) -> bool {
        self.profile.is_some()
    }

    /// Whether this is the stock side of a comparison.
    pub fn is_baseline(&self) -> bool {
        self.curve.as_ref().is_some_and(|path| path.ends_with(STOCK))
    }

    /// Takes `model` through `steps` calls of `learn`, which gives the loss. Each step covers `count` of `unit`.
    pub fn train<M>(
        &self,
        mut model: M,
        steps: usize,
        (count, unit): (usize, &str),
        device: &Device,
        mut learn: impl FnMut(M, usize) -> (M, f32),
    ) -> Result<M> {
        let progress = progress_bar(steps)?;
        let mut trace = self.profile.as_deref().map(open_trace).transpose()?;
        let mut curve = Curve {
            device: device.identity().map(|it| it.name).unwrap_or_default(),
            losses: Vec::new(),
            seconds: Vec::new(),
        };
        for step in 1..=steps {
            let start = Instant::now();
            let loss;
            (model, loss) = match trace.take_if(|_| step == steps) {
                Some(mut file) => {
                    let (learnt, profile) = burn_tile::profile(device, || learn(model, step));
                    progress.suspend(|| println!("{profile}"));
                    file.set_len(0).and_then(|()| file.write_all(profile.trace().as_bytes()))?;
                    learnt
                }
                None => learn(model, step),
            };
            let seconds = start.elapsed().as_secs_f64();
            ensure!(loss.is_finite(), "the loss is {loss} at step {step}; try a lower --learning-rate");
            curve.losses.push(loss.into());
            curve.seconds.push(seconds);

            let status = format!("loss {loss:.4}  {:.0} {unit}/s", count as f64 / seconds);
            if step == 1 || step == steps || step.is_multiple_of(steps.div_ceil(10)) {
                progress.suspend(|| println!("step {step:>4}  {status}"));
            }
            progress.set_message(status);
            progress.inc(1);
        }
        progress.finish_and_clear();
        if let Some(path) = &self.curve {
            fs::File::create_new(path)?.write_all(&serde_json::to_vec(&curve)?)?;
        }
        Ok(model)
    }
}

pub fn progress_bar(steps: usize) -> Result<ProgressBar> {
    Ok(ProgressBar::new(steps as u64)
        .with_style(ProgressStyle::with_template("{bar:30} {pos}/{len}  {msg}  {eta} left")?))
}

/// Only an earlier trace is replaced, and not before the new one is there.
fn open_trace(path: &Path) -> Result<fs::File> {
    let file = fs::File::options().read(true).append(true).create(true).open(path);
    let file = file.with_context(|| format!("--profile: cannot write {}", path.display()))?;
    let (expected, mut opening) = (br#"{"traceEvents":"#, Vec::new());
    (&file).take(expected.len() as u64).read_to_end(&mut opening)?;
    ensure!(opening.is_empty() || opening == expected, "--profile: {} exists and is not a trace", path.display());
    Ok(file)
}

const STOCK: &str = "stock Burn";
const PLUGIN: &str = "burn-tile";

fn compare(path: &Path) -> Result<()> {
    ensure!(burn_tile::Config::from_env()?.mode != burn_tile::Mode::Off, "BURN_TILE=off leaves nothing to compare");
    plot_file::ensure_writable(path)?;
    let folder = tempfile::tempdir()?;
    let side = |name: &str| -> Result<Curve> {
        println!("== {name}");
        let (curve, mut command) = (folder.path().join(name), Command::new(std::env::current_exe()?));
        command.arg("--curve").arg(&curve).args(std::env::args_os().skip(1));
        command.envs((name == STOCK).then_some(("BURN_TILE", "off")));
        ensure!(command.status()?.success(), "the run on {name} failed");
        Ok(serde_json::from_slice(&fs::read(curve)?)?)
    };
    let (stock, plugin) = (side(STOCK)?, side(PLUGIN)?);
    let gap = stock.losses.iter().zip(&plugin.losses).map(|(a, b)| (a - b).abs()).fold(0.0, f64::max);
    let [theirs, ours] = [&stock, &plugin].map(|it| {
        let mut seconds = it.seconds.clone();
        seconds.sort_by(f64::total_cmp);
        seconds[seconds.len() / 2]
    });
    let title = format!("The median step is {:.2}x stock Burn's speed on {}", theirs / ours, plugin.device);
    plot_file::write(path, &plot::draw(&title, [(STOCK, &stock), (PLUGIN, &plugin)])?)?;
    println!("\n{title}. The losses differ by {gap:.1e} at most. See {}", path.display());
    Ok(())
}
