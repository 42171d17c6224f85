"""Compiles the launches of one problem for a GPU, under the plan that runs there untimed, and counts what they hold."""

import argparse
import json
import re
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from os import cpu_count
from pathlib import Path

from . import budgets, counts, cuda
from .exporter import Exporter, Job


def extents(text: str) -> tuple[int, int, int]:
    found = re.fullmatch(r"([1-9]\d*)x([1-9]\d*)x([1-9]\d*)", text)
    if not found:
        raise argparse.ArgumentTypeError(f"`{text}` is not three positive numbers, like 4096x4096x4096")
    return int(found[1]), int(found[2]), int(found[3])


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="machine-code.sh", description=__doc__)
    parser.add_argument("--compiler", choices=["cpp", "llvm", "radv"], default="cpp", help="for an H100, or for RDNA3")
    parser.add_argument("--dtype", choices=["f16", "bf16", "f32"], default="f16")
    parser.add_argument("--layout", choices=["NN", "NT", "TN", "TT"], type=str.upper, default="NN")
    parser.add_argument(
        "--op",
        default="matmul",
        help="a `bare` sample of src/ops/table/entries; any other name lists them. "
        "conv has M pixels, N filters of 3x3 and K channels; a reduction has M rows of K terms; "
        "an attention has M queries, heads of N and K keys; N is also the experts' inner width, a scatter's rows "
        "and a norm's groups",
    )
    parser.add_argument("--plan", help="for a matmul, in place of the untimed pick")
    parser.add_argument("--out", type=Path, help="a folder for each launch's code. The first tile kernel's is `main`")
    what = parser.add_mutually_exclusive_group(required=True)
    what.add_argument("extents", metavar="MxNxK", type=extents, nargs="?")
    what.add_argument(
        "--check", action="store_true", help="hold the benchmark's GPU rows, and each op, to their budgets"
    )
    arguments = parser.parse_args()
    if arguments.plan and "matmul" not in arguments.op:
        parser.error(f"{arguments.op} takes no --plan")
    if arguments.compiler == "radv" and arguments.dtype == "bf16":
        parser.error("RADV has no bf16 on RDNA3")
    return arguments


def describe(
    compiler: str, job: Job, exported: Path, out: Path, assembled: dict[str, cuda.Assembled] | None
) -> tuple[str, int, list[cuda.Assembled]]:
    """The job's part of the report, its faults, and its kernels for CUDA. With `assembled`, a kernel that came before
    is not compiled again."""
    answer = json.loads((exported / "launches.json").read_text())
    lines = [str(job), *(f"  {row['problem']}: {row['plan']}" for row in answer["rows"])]
    main = next((nth for nth, it in enumerate(answer["launches"]) if it["kernel"].startswith("tile_")), 0)
    known, faults, kernels = {} if assembled is None else assembled, 0, []
    out.mkdir(parents=True, exist_ok=True)
    for nth, launch in enumerate(answer["launches"]):
        name = re.sub(r"(?<=[a-z]{3})_[a-z]{1,2}_.*|_[0-9a-f]{8}.*", "", launch["kernel"])
        stem, source = out / ("main" if nth == main else f"{nth}-{name}"), (exported / f"{nth}.source").read_text()
        stem.with_suffix(".json").write_text(json.dumps(launch))
        own, timing = [], ""
        if compiler == "radv":
            stem.with_suffix(".s").write_text(source)
            found = counts.of_rdna(source)
        else:
            if assembled is None or source not in known:
                known[source] = cuda.assemble(source, compiler == "llvm", stem)
            kernel = known[source]
            found = counts.of_sass(kernel.listing, launch["cubes"], launch["threads"], launch["shared"])
            own = ["`ptxas` serialised its wgmma"] if kernel.is_serialised else []
            kernels.append(kernel)
            timing = f"; NVRTC {kernel.seconds:.1f} s" if compiler == "cpp" else ""
        lines.append(f"    {name}, {launch['cubes']} cubes of {launch['threads']}: {found.summary}{timing}")
        own += budgets.faults(compiler, job, found, nth == main, launch["cubes"])
        lines += [f"    OVER BUDGET: {fault}" for fault in own]
        faults += len(own)
    return "\n".join(lines), faults, kernels


def main() -> None:
    arguments = parse_arguments()
    compiler = arguments.compiler
    single = Job(arguments.op, arguments.dtype, arguments.extents, arguments.layout, arguments.plan)
    with tempfile.TemporaryDirectory() as scratch:
        exporter = Exporter(compiler, Path(scratch))
        ops = exporter.ops()
        if arguments.op not in ops:
            sys.exit(f"error: no op is named {arguments.op}. There are {', '.join(ops)}.")
        checked = budgets.benchmark_jobs(compiler) + [job for listed in ops.values() for job in listed]
        jobs = {Path(scratch, str(nth)): job for nth, job in enumerate(checked if arguments.check else [single])}
        for folder in jobs:
            folder.mkdir()
        exporter.export(jobs)
        assembled: dict[str, cuda.Assembled] | None = None if arguments.out else {}

        def report(folder: Path) -> tuple[str, int, list[cuda.Assembled]]:
            own = str(jobs[folder]).replace(" ", "-") if arguments.check else ""
            return describe(compiler, jobs[folder], folder, arguments.out / own if arguments.out else folder, assembled)

        faults, kernels = 0, dict[Job, list[cuda.Assembled]]()
        with ThreadPoolExecutor(cpu_count()) as pool:
            for job, (text, own, kernels[job]) in zip(jobs.values(), pool.map(report, jobs)):
                print(text, flush=True)
                faults += own
    if arguments.check and compiler == "cpp":
        slowest = {job: max(listed, key=lambda it: it.seconds) for job, listed in kernels.items()}
        for fault in budgets.slow_compiles(slowest):
            print(f"OVER BUDGET: {fault}")
            faults += 1
    if arguments.check and faults:
        sys.exit(f"error: {faults} figures are over their budgets")


main()
