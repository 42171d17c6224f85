//! Turns an ONNX file into Rust and weights, with `burn-onnx`.

use std::fs::{self, File};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::panic::{self, AssertUnwindSafe};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use burn_onnx::ModelGen;

pub struct Imported {
    pub source: PathBuf,
    pub weights: PathBuf,
}

/// Each file has a folder of its own under `cache`.
pub fn import(file: &Path, cache: &Path) -> Result<Imported> {
    let file = std::path::absolute(file)?;
    let name = Path::new(file.file_name().context("it has no name")?);
    let folder = cache.join(format!("{}-{}", name.with_extension("").display(), digest(&file)));
    let [source, weights] = ["rs", "bpk"].map(|extension| folder.join(name).with_extension(extension));
    let [file, folder] = [&file, &folder].map(|it| it.to_str().context("burn-onnx takes only paths in UTF-8"));
    let (file, folder) = (file?, folder?);

    // `ModelGen::new` would also log every step to standard output.
    keeping_time(&source, || catching(|| ModelGen::default().input(file).out_dir(folder).run_from_cli()))?;
    Ok(Imported { source, weights })
}

pub fn digest(value: impl Hash) -> String {
    format!("{:016x}", BuildHasherDefault::<DefaultHasher>::new().hash_one(value))
}

/// Cargo compiles a file again if its time has changed, so a file that `write` leaves the same keeps its time.
pub fn keeping_time(file: &Path, write: impl FnOnce() -> Result<()>) -> Result<()> {
    let before = fs::read(file).ok().zip(fs::metadata(file).and_then(|it| it.modified()).ok());
    write()?;
    match before {
        Some((bytes, time)) if bytes == fs::read(file)? => {
            Ok(File::options().write(true).open(file)?.set_modified(time)?)
        }
        _ => Ok(()),
    }
}

/// The importer reports every failure as a panic.
fn catching(importer: impl FnOnce()) -> Result<()> {
    let hook = panic::take_hook();
    panic::set_hook(Box::new(|_| ()));
    let outcome = panic::catch_unwind(AssertUnwindSafe(importer));
    panic::set_hook(hook);
    outcome.map_err(|cause| {
        let text = cause.downcast_ref::<String>().map(String::as_str).or(cause.downcast_ref::<&str>().copied());
        anyhow!("burn-onnx cannot import it: {}", text.unwrap_or("it gave no reason"))
    })
}
