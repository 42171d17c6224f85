//! Tunes products ahead of time, shows how the cost model's order compares with the clock, and
//! exports the choices as a CubeCL bundle.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use burn::prelude::*;
use burn_tile::{Config, Mode, Plan, Tune, ops};
use burn_tile_examples::exit_code;
use burn_tile_examples::shapes::{self, Precision, Problem};
use burn_tile_examples::tuning_checks::{CAPTION, check_fit, check_outputs, folder_of};
use clap::Parser;
use cubecl::bundle::BundleFormat;
use indicatif::{ProgressBar, ProgressStyle};
use plotters::prelude::*;

/// Tunes products ahead of time, and compares the cost model's ranks with measured times.
#[derive(Parser)]
struct Arguments {
    /// Products as MxNxK, or CSV files with columns m, n, k and optionally layout and scale
    #[arg(required = true, value_name = "SHAPE|FILE")]
    problems: Vec<String>,
    /// Keep only the CSV rows of this scale, such as cpu or gpu
    #[arg(long)]
    scale: Option<String>,
    /// The operands' type
    #[arg(long, value_enum, default_value = "f32")]
    dtype: Precision,
    /// How many of the model's best plans to time for the table
    #[arg(long, default_value_t = 12, value_parser = clap::value_parser!(u16).range(1..))]
    plans: u16,
    /// Where to draw rank against time. Only an earlier drawing is replaced
    #[arg(long, default_value = "tune.svg", value_name = "FILE")]
    svg: PathBuf,
    /// Where to export the cache. Only an earlier bundle is replaced
    #[arg(long, default_value = "tune.bundle", value_name = "FILE")]
    export: PathBuf,
}

/// The seconds of a problem's plans, in the model's order.
type Timings = (Problem, Vec<f64>);

fn main() -> ExitCode {
    env_logger::init();
    exit_code(tune(&Arguments::parse()))
}

fn tune(arguments: &Arguments) -> Result<()> {
    let problems = read_problems(arguments)?;
    check_outputs(&arguments.svg, &arguments.export)?;
    burn_tile::cache_kernels();
    burn_tile::install_with(Config::default().with_mode(Mode::Force).with_tune(Tune::Full))?;
    let device = Device::default();
    arguments.dtype.check(&device)?;
    for problem in &problems {
        check_fit(problem, arguments.dtype, &device)?;
    }

    let style = ProgressStyle::with_template("{bar:30} {pos}/{len}  {msg}")?;
    let progress = ProgressBar::new(problems.len() as u64).with_style(style);
    let mut timings: Vec<Timings> = Vec::new();
    for problem in problems {
        progress.set_message(problem.to_string());
        let (lhs, rhs) = problem.operands(arguments.dtype, &device);
        // Under `full`, the first call times the candidates and stores the winner.
        ops::try_matmul(lhs.clone(), rhs.clone())?
            .sum()
            .try_into_data()
            .with_context(|| format!("{problem} did not run"))?;

        let mut table = format!("{problem}\n rank   model ms  measured ms  plan\n");
        let mut times = Vec::new();
        for (candidate, rank) in ops::matmul_plans(&lhs, &rhs)?.iter().zip(1..=arguments.plans) {
            let seconds = time(&lhs, &rhs, candidate.plan)?;
            let estimate = candidate.estimate.as_secs_f64();
            table += &format!("{rank:>5} {:>10.3} {:>12.3}  {}\n", estimate * 1e3, seconds * 1e3, candidate.plan);
            times.push(seconds);
        }
        progress.suspend(|| println!("{table}"));
        timings.push((problem, times));
        progress.inc(1);
    }
    progress.finish_and_clear();

    for row in burn_tile::report().rows().iter().filter(|row| row.source != Some(burn_tile::Source::Pinned)) {
        let choice = row.plan.map(|plan| plan.to_string()).or(row.reason.as_ref().map(ToString::to_string));
        println!("{}: {}", row.problem, choice.unwrap_or_default());
    }
    let (svg, export) = (arguments.svg.display(), arguments.export.display());
    let name = device.identity().map(|it| it.name).unwrap_or_default();
    // Tuning can take hours, in which a file may have appeared.
    check_outputs(&arguments.svg, &arguments.export)?;
    draw(&timings, &name, &arguments.svg).with_context(|| format!("cannot write {svg}"))?;
    export_cache(&arguments.export).with_context(|| format!("cannot write {export}"))?;
    println!("\ndrew {svg}, and exported the cache to {export}");
    Ok(())
}

fn read_problems(arguments: &Arguments) -> Result<Vec<Problem>> {
    let is_wanted = |row: &Problem| arguments.scale.as_ref().is_none_or(|scale| scale.eq_ignore_ascii_case(&row.scale));
    let (mut problems, mut scales) = (Vec::new(), BTreeSet::new());
    for word in &arguments.problems {
        match word.parse() {
            Ok(problem) => problems.push(problem),
            Err(error) if !Path::new(word).exists() => bail!("{error}, and there is no such file"),
            Err(_) => {
                let rows = File::open(word).map_err(Into::into).and_then(shapes::read_csv);
                let rows = rows.with_context(|| format!("cannot read {word}"))?;
                scales.extend(rows.iter().map(|row| row.scale.to_ascii_lowercase()));
                problems.extend(rows.into_iter().filter(is_wanted));
            }
        }
    }
    if let Some(scale) = &arguments.scale {
        let is_known = scales.is_empty() || scales.contains(&scale.to_ascii_lowercase());
        ensure!(is_known, "--scale: no row has the scale `{scale}`; the rows have {scales:?}");
    }
    Ok(problems)
}

/// In a folder of its own at first, since CubeCL deletes whatever has the name of its scratch file.
fn export_cache(path: &Path) -> Result<()> {
    let scratch = tempfile::tempdir_in(folder_of(path))?;
    let staged = scratch.path().join("bundle");
    cubecl::environment::bundle().save(&staged, BundleFormat::Flat)?;
    Ok(fs::rename(staged, path)?)
}

/// The best of a few runs; the first also compiles.
fn time(lhs: &Tensor<2>, rhs: &Tensor<2>, plan: Plan) -> Result<f64> {
    let mut best = f64::INFINITY;
    for _ in 0..8 {
        let start = Instant::now();
        let result = ops::matmul_with(lhs.clone(), rhs.clone(), plan)?;
        result.device().sync()?;
        best = best.min(start.elapsed().as_secs_f64());
    }
    Ok(best)
}

fn draw(timings: &[Timings], device: &str, path: &Path) -> Result<()> {
    let relative = |times: &[f64]| {
        let best = times.iter().copied().fold(f64::INFINITY, f64::min);
        (1usize..).zip(times.iter().map(|time| time / best).collect::<Vec<_>>())
    };
    let points = || timings.iter().flat_map(|(_, times)| relative(times));
    let ranks = points().map(|(rank, _)| rank).max().unwrap_or(1);
    let slowest = points().map(|(_, time)| time).fold(1.2, f64::max);

    let canvas = SVGBackend::new(path, (900, 560)).into_drawing_area();
    canvas.fill(&WHITE)?;
    let mut chart = ChartBuilder::on(&canvas)
        .caption(format!("{CAPTION} {device}"), ("sans-serif", 20))
        .margin(16)
        .x_label_area_size(44)
        .y_label_area_size(56)
        .build_cartesian_2d(0..ranks + 1, 0.95..slowest * 1.1)?;
    chart
        .configure_mesh()
        .light_line_style(TRANSPARENT)
        .x_desc("rank in the cost model")
        .y_desc("time over the problem's best")
        .draw()?;
    for (index, (problem, times)) in timings.iter().enumerate() {
        let colour = Palette99::pick(index).to_rgba();
        chart
            .draw_series(LineSeries::new(relative(times), colour.filled()).point_size(3))?
            .label(problem.to_string())
            .legend(move |at| Circle::new(at, 4, colour.filled()));
    }
    chart.configure_series_labels().position(SeriesLabelPosition::UpperLeft).background_style(WHITE.mix(0.8)).draw()?;
    Ok(canvas.present()?)
}
