//! What the tuning example refuses before it spends any time.

use std::fs::{self, File};
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use burn::backend::DispatchDevice;
use burn::tensor::Device;
use indicatif::HumanBytes;

use crate::shapes::{Precision, Problem};

/// How the example's drawings begin their title, by which it knows them.
pub const CAPTION: &str = "Model rank against measured time on";
/// A drawing's title and a bundle's header lie within this many bytes of the start.
const OPENING_BYTES: u64 = 1024;

/// Each matrix must fit the device's largest buffer, and the three its memory.
pub fn check_fit(problem: &Problem, precision: Precision, device: &Device) -> Result<()> {
    let DispatchDevice::Cube(device) = device.as_dispatch() else { bail!("{device:?} runs no tile kernels") };
    let client = device.client();
    let (name, memory) = (&client.properties().identity.name, &client.properties().memory);
    let [m, n, k] = problem.extents().map(|extent| extent as u64);
    let bytes = |rows: u64, columns| rows.saturating_mul(columns).saturating_mul(precision.dtype().size() as u64);
    let matrices = [("left operand", bytes(m, k)), ("right operand", bytes(k, n)), ("result", bytes(m, n))];
    for (matrix, needed) in matrices {
        ensure!(
            needed <= memory.max_page_size,
            "{problem} does not fit: its {matrix} takes at least {}, and the largest buffer of {name} is {}",
            HumanBytes(needed),
            HumanBytes(memory.max_page_size)
        );
    }
    let needed = matrices.iter().fold(0, |sum, (_, bytes)| bytes.saturating_add(sum));
    let limit = memory.max_memory().unwrap_or(u64::MAX);
    ensure!(
        needed <= limit,
        "{problem} does not fit: it takes {}, and {name} has {}",
        HumanBytes(needed),
        HumanBytes(limit)
    );
    Ok(())
}

/// Both paths must be writable, and hold nothing but what an earlier run wrote.
pub fn check_outputs(svg: &Path, export: &Path) -> Result<()> {
    let is_drawing = |opening: &[u8]| String::from_utf8_lossy(opening).contains(CAPTION);
    let is_bundle = |opening: &[u8]| cubecl::bundle::flat_bundle_version(opening).is_some();
    // A drawing is written in place, so it may go to a device such as `/dev/null`.
    if !svg.exists() || svg.is_file() || svg.is_dir() {
        check_output(svg, "a drawing of this example", is_drawing)
            .with_context(|| format!("--svg {}", svg.display()))?;
    }
    check_output(export, "a bundle", is_bundle).with_context(|| format!("--export {}", export.display()))?;
    let [svg_folder, export_folder] = [folder_of(svg).canonicalize()?, folder_of(export).canonicalize()?];
    let is_same = svg_folder == export_folder && svg.file_name() == export.file_name();
    ensure!(!is_same, "--svg and --export both name {}", svg.display());
    Ok(())
}

pub fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

fn check_output(path: &Path, kind: &str, is_own: fn(&[u8]) -> bool) -> Result<()> {
    if path.exists() {
        ensure!(path.is_file(), "it is not a plain file");
        let mut opening = Vec::new();
        File::open(path)?.take(OPENING_BYTES).read_to_end(&mut opening)?;
        ensure!(opening.is_empty() || is_own(&opening), "it exists and is not {kind}; move it, or name another file");
    }
    let folder = folder_of(path);
    let probe = fs::create_dir_all(folder).and_then(|()| tempfile::tempfile_in(folder));
    probe.map(drop).with_context(|| format!("cannot write in {}", folder.display()))
}
