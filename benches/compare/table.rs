use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result};

/// Prints and saves each row as it is measured, so that a run that is cut short loses nothing.
#[derive(Default)]
pub struct Table {
    csv: Option<csv::Writer<File>>,
    device: String,
    widths: Vec<usize>,
}

impl Table {
    pub fn saved_to(path: &Path) -> Result<Self> {
        let csv = csv::Writer::from_path(path).with_context(|| format!("cannot write {}", path.display()))?;
        Ok(Self { csv: Some(csv), ..Self::default() })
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
