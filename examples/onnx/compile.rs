//! Builds the worker around generated code. It is an example of this package, so it links the Burn that is already built.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::import::{Imported, digest, keeping_time};
use crate::interface::Interface;

/// Gives the path of a worker that has these models, in this order. One build for all saves a link for each.
pub fn build_worker(models: &[(&Interface, Imported)], cache: &Path) -> Result<PathBuf> {
    let name = digest(Vec::from_iter(models.iter().map(|it| &it.1.source)));
    let list = cache.join(format!("models-{name}.rs"));
    keeping_time(&list, || Ok(fs::write(&list, listing(models))?))?;

    let features = env::var("BURN_TILE_FEATURES").context("run this example through scripts/onnx.sh")?;
    let built = Command::new("cargo")
        .args(["rustc", "--locked", "--manifest-path", env!("CARGO_MANIFEST_PATH"), "--features", &features])
        .args(["--example", "onnx_worker", "--message-format=json-render-diagnostics"])
        // Cargo keeps a build for each value, so going back to an earlier model compiles nothing.
        .args(["--", "--cfg=onnx_models", &format!("--cfg=onnx_models=\"{name}\"")])
        .env("BURN_TILE_ONNX_MODELS", &list)
        .stderr(Stdio::inherit())
        .output()
        .context("cannot start Cargo")?;
    ensure!(built.status.success(), "the generated code did not compile; the errors are above");
    let messages = serde_json::Deserializer::from_slice(&built.stdout).into_iter::<Value>();
    let executable = messages.filter_map(|it| Some(PathBuf::from(it.ok()?["executable"].as_str()?))).last();
    executable.context("Cargo built no worker")
}

/// Declares each generated file as a module, and lists the functions that load them.
fn listing(models: &[(&Interface, Imported)]) -> String {
    let (mut modules, mut loaders) = (String::new(), String::new());
    for (nth, (interface, Imported { source, weights })) in models.iter().enumerate() {
        let each = |count, item: fn(usize) -> String| (0..count).map(item).collect::<Vec<_>>().join(", ");
        let [inputs, outputs] = [interface.inputs.len(), interface.outputs.len()];
        let names = each(inputs, |it| format!("x{it}"));
        let uploads = each(inputs, |it| format!("onnx::Value::from_data(&inputs[{it}], device)"));
        let arguments = each(inputs, |it| format!("Clone::clone(&x{it})"));
        let results = each(outputs, |it| format!("y{it}"));
        let reads = each(outputs, |it| format!("onnx::Value::into_data(y{it})"));
        modules += &format!("#[allow(warnings, clippy::all)]\n#[path = {source:?}]\nmod model{nth};\n");
        loaders += &format!(
            "    |inputs, device| {{
        let model = model{nth}::Model::from_file({weights:?}, device);
        let ({names}) = ({uploads});
        Box::new(move || {{
            let ({results}) = model.forward({arguments});
            vec![{reads}]
        }})
    }},\n"
        );
    }
    format!("{modules}#[allow(unused, clippy::all)]\nconst MODELS: &[onnx::Load] = &[\n{loaders}];\n")
}
