"""Exports five published models to ONNX, and runs them through scripts/onnx.sh against ONNX Runtime's values.

Needs torch, transformers, onnx, onnxscript and onnxruntime. Other flags, such as --no-stock, go to onnx.sh.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

import onnx
import onnxruntime
import torch
from safetensors.numpy import save_file

from onnx_models import PUBLISHED, TINY, Model

ROOT = Path(__file__).resolve().parents[1]
EXPORTS = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "burn-tile", "onnx", "exports")
STORED = ROOT / "tests" / "stored" / "onnx"
COLUMNS = ["model", "from ONNX Runtime", "largest value", "stock ms", "plugin ms", "speed-up", "stock launches"]
COLUMNS += ["plugin launches", "on Burn's kernels", "attentions that stored scores"]


class Positional(torch.nn.Module):  # type: ignore[misc,unused-ignore]
    """Calls a model with its inputs by name, and gives only the named outputs."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.module: Any = model.source
        self.inputs, self.outputs = list(model.inputs), model.outputs

    def forward(self, *inputs: torch.Tensor) -> Any:
        result = self.module(**dict(zip(self.inputs, inputs)))
        return result if isinstance(result, tuple) else tuple(result[name] for name in self.outputs)


def export(model: Model, file: Path) -> None:
    """Writes the model, and beside it its inputs with ONNX Runtime's outputs."""
    file.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(model.source, Path):
        proto = onnx.load(model.source)
    else:
        names = {"input_names": list(model.inputs), "output_names": list(model.outputs)}
        module, inputs = Positional(model).eval(), tuple(model.inputs.values())
        torch.onnx.export(module, inputs, file, **names, dynamo=model.dynamo, external_data=False, verbose=False)
        proto = onnx.load(file)
    # The exporter notes each node's stack trace, which has the paths of this machine.
    for node in proto.graph.node:
        del node.metadata_props[:]
    onnx.save(proto, file)

    feed = {name: tensor.numpy() for name, tensor in model.inputs.items()}
    outputs = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"]).run(model.outputs, feed)
    save_file(feed | dict(zip(model.outputs, outputs)), file.with_suffix(".safetensors"))


def print_table(names: list[str], results: list[Any]) -> None:
    rows, speed_ups = [COLUMNS, ["---"] * len(COLUMNS)], []
    for name, result in zip(names, results):
        plugin, stock = result["plugin"], result["stock"]
        (error,), profile = plugin["from_expected"], plugin["profile"]
        cells = {
            "model": name,
            # JSON has null for an infinite difference.
            "from ONNX Runtime": "inf" if error["largest"] is None else f"{error['largest']:.1e}",
            "largest value": f"{error['magnitude']:.3g}",
            "plugin ms": f"{plugin['seconds'] * 1e3:.1f}",
            "plugin launches": str(profile["launches"]),
            "on Burn's kernels": "" if profile["burn_share"] is None else f"{profile['burn_share']:.1%}",
            "attentions that stored scores": str(profile["near_misses"]),
        }
        if stock:
            speed_ups.append(stock["seconds"] / plugin["seconds"])
            cells["stock ms"], cells["speed-up"] = f"{stock['seconds'] * 1e3:.1f}", f"{speed_ups[-1]:.2f}×"
            cells["stock launches"] = str(stock["profile"]["launches"])
        rows.append([cells.get(column, "") for column in COLUMNS])
    if speed_ups:
        cells = {"model": "geometric mean", "speed-up": f"{statistics.geometric_mean(speed_ups):.2f}×"}
        rows.append([cells.get(column, "") for column in COLUMNS])
    print(f"device: {results[0]['device']}\n")
    print("\n".join(f"| {' | '.join(row)} |" for row in rows))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--only", nargs="+", choices=PUBLISHED, default=list(PUBLISHED))
    parser.add_argument("--profiles", action="store_true", help="print each model's kernels before the table")
    parser.add_argument("--store-tiny", action="store_true", help="only rewrite the tiny models of tests/stored/onnx")
    arguments, flags = parser.parse_known_args()

    if arguments.store_tiny:
        for name, make in TINY.items():
            torch.manual_seed(0)
            export(make(), STORED / f"{name}.onnx")
        return 0

    files = [EXPORTS / f"{name}.onnx" for name in arguments.only]
    values = [file.with_suffix(".safetensors") for file in files]
    for file, written_last in zip(files, values):
        if not (file.exists() and written_last.exists()):
            torch.manual_seed(0)
            export(PUBLISHED[file.stem](), file)

    command: list[str | Path] = [ROOT / "scripts" / "onnx.sh", *files, "--values", *values, "--json", *flags]
    run = subprocess.run(command, stdout=subprocess.PIPE, check=False)
    results = [json.loads(line) for line in run.stdout.splitlines()]
    if arguments.profiles:
        for name, result in zip(arguments.only, results):
            print(f"{name}: {result['plugin']['profile']['table']}\n")
    if len(results) == len(files):
        print_table(arguments.only, results)
    return run.returncode


if __name__ == "__main__":
    sys.exit(main())
