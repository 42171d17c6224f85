use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::plot;

/// Prints and saves each row as it is measured, so that a run that is cut short loses nothing.
pub struct Table {
    csv: Option<csv::Writer<File>>,
    svg: Option<PathBuf>,
    speedups: Vec<(String, f64)>,
    device: String,
    widths: Vec<usize>,
}

impl Table {
    pub fn new(csv: Option<&Path>, svg: Option<PathBuf>) -> Result<Self> {
        let csv = csv.map(|path| csv::Writer::from_path(path).with_context(|| cannot_write(path))).transpose()?;
        Ok(Self { csv, svg, speedups: Vec::new(), device: String::new(), widths: Vec::new() })
    }

    /// Adds a speed-up over stock Burn to the drawing.
    pub fn plot(&mut self, name: impl Into<String>, speedup: f64) -> Result<()> {
        self.speedups.push((name.into(), speedup));
        let draw = |path: &PathBuf| plot::draw(path, &self.device, &self.speedups).with_context(|| cannot_write(path));
        self.svg.as_ref().map_or(Ok(()), draw)
    }

    /// Each column is a name and a width.
    pub fn begin(&mut self, device: &str, columns: &[(&str, usize)]) -> Result<()> {
        println!("device: {device}");
        let names: Vec<String>;
        (names, self.widths) = columns.iter().map(|(name, width)| (name.to_string(), *width)).unzip();
        self.device = device.into();
        self.write("device".into(), names)
    }

    pub fn push(&mut self, row: Vec<String>) -> Result<()> {
        self.write(self.device.clone(), row)
    }

    fn write(&mut self, device: String, cells: Vec<String>) -> Result<()> {
        let padded: Vec<String> =
            cells.iter().zip(&self.widths).map(|(cell, width)| format!("{cell:>width$}")).collect();
        println!("{}", padded.join("  "));
        if let Some(csv) = &mut self.csv {
            csv.write_record([device].into_iter().chain(cells))?;
            csv.flush()?;
        }
        Ok(())
    }
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write {}", path.display())
}

pub fn milliseconds(seconds: f64) -> String {
    format!("{:.4}", seconds * 1e3)
}

pub fn geometric_mean(ratios: &[f64]) -> f64 {
    (ratios.iter().map(|ratio| ratio.ln()).sum::<f64>() / ratios.len() as f64).exp()
}

pub fn median(mut samples: Vec<f64>) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[samples.len() / 2]
}
