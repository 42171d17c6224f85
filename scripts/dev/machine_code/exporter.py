"""Builds the crate's unit tests, one of which runs jobs on the mock device."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from . import cuda

ROOT = Path(__file__).parents[3]

# In the order of their dependencies, each with its edition and features.
LLVM_CRATES = {
    "llvm-sys": ("2021", ["no-llvm-linking", "disable-alltargets-init"]),
    "pliron-llvm": ("2024", ["llvm-sys", "std"]),
    "cubecl-llvm": ("2024", ["std", "nvptx"]),
}


@dataclass(frozen=True)
class Job:
    op: str
    dtype: str
    extents: tuple[int, int, int]
    layout: str
    plan: str | None = None

    def __str__(self) -> str:
        return f"{self.op} {self.dtype} {'x'.join(map(str, self.extents))} {self.layout}"

    @staticmethod
    def parse(op: str, problem: str) -> "Job":
        dtype, extents, layout = problem.split()
        m, n, k = map(int, extents.split("x"))
        return Job(op, dtype, (m, n, k), layout)


def cargo(*arguments: str) -> list[Any]:
    command = ["cargo", arguments[0], "--locked", "--features", os.environ["BURN_TILE_FEATURES"], *arguments[1:]]
    result = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE)
    if result.returncode:
        sys.exit(result.returncode)
    return [json.loads(line) for line in result.stdout.splitlines()]


def build_tests(*rustc_options: str) -> list[Any]:
    command = ["rustc", "--lib", "--profile", "test"] if rustc_options else ["test", "--lib", "--no-run"]
    messages = cargo(*command, "-q", "--message-format=json-render-diagnostics", "--", *rustc_options)
    return [it for it in messages if it["reason"] == "compiler-artifact"]


def executable(artifacts: list[Any]) -> Path:
    return Path(next(it["executable"] for it in artifacts if it["executable"]))


def with_llvm(artifacts: list[Any]) -> list[Any]:
    """Cargo would have CubeCL download its own LLVM, so `rustc` builds these crates, for the one that lavapipe uses."""
    cache = Path(os.environ["BURN_TILE_CACHE"])
    llvm = Path(os.environ.get("BURN_TILE_LIBLLVM", cache / "lavapipe/lib/libLLVM.so.23.1"))
    if not llvm.is_file():
        sys.exit(f"error: {llvm} is missing. Set BURN_TILE_LIBLLVM to the shared library of LLVM 23.")
    (metadata,) = cargo("metadata", "--all-features", "--format-version=1")
    nodes = {it["id"]: it for it in metadata["resolve"]["nodes"]}
    # A crate that build scripts use too is built twice, and theirs is not optimised.
    by_optimisation = sorted(artifacts, key=lambda it: str(it["profile"]["opt_level"]))
    libraries = {
        it["package_id"]: it["filenames"][0] for it in by_optimisation if it["target"]["kind"] != ["custom-build"]
    }
    dependencies = executable(artifacts).parent
    folder = dependencies.parent / "cubecl-llvm"
    search = ["-L", f"dependency={dependencies}", "-L", str(folder)]
    packages = {it["name"]: it for it in metadata["packages"]}
    for name, (edition, features) in LLVM_CRATES.items():
        package = packages[name]
        # A build with CUDA has them, and a second copy would register each of their operations again.
        if package["id"] in libraries:
            continue
        needed = {it["name"]: libraries[it["pkg"]] for it in nodes[package["id"]]["deps"] if it["pkg"] in libraries}
        crate = name.replace("-", "_")
        library = libraries[package["id"]] = folder / f"lib{crate}.rlib"
        if not library.exists() or any(Path(it).stat().st_mtime > library.stat().st_mtime for it in needed.values()):
            print(f"building {name}", file=sys.stderr)
            source = Path(package["manifest_path"]).parent / "src/lib.rs"
            command = ["rustc", str(source), "--crate-type=rlib", f"--crate-name={crate}", f"--edition={edition}"]
            command += [f'--cfg=feature="{it}"' for it in features] + [
                f"--extern={it}={at}" for it, at in needed.items()
            ]
            subprocess.run([*command, *search, "--cap-lints=allow", f"--out-dir={folder}"], check=True)
    links = [str(llvm), f"-Wl,-rpath,{llvm.parent}"]
    externs = [f"--extern={it.replace('-', '_')}={libraries[packages[it]['id']]}" for it in ("cubecl-llvm", "llvm-sys")]
    options = ["--cfg=cubecl_llvm", "-Copt-level=0", "--cap-lints=warn"]
    return build_tests(*options, *externs, *search, *(f"-Clink-arg={it}" for it in links))


def radv_variables() -> dict[str, str]:
    manifests = os.environ.get("BURN_TILE_RADV_ICD") or next(Path("/usr/share/vulkan/icd.d").glob("radeon_icd*"), None)
    if not manifests:
        sys.exit("error: found no RADV. Install Mesa 25.0's Vulkan drivers, or set BURN_TILE_RADV_ICD to its manifest.")
    return {"VK_DRIVER_FILES": str(manifests), "RADV_FORCE_FAMILY": "navi31"}


class Exporter:
    def __init__(self, compiler: str, scratch: Path) -> None:
        self.compiler, self.scratch = compiler, scratch
        self.variables = {name: value for name, value in os.environ.items() if not name.startswith("BURN_TILE")}
        self.variables["CUDA_PATH"] = str(cuda.toolkit())
        self.variables |= radv_variables() if compiler == "radv" else {}
        artifacts = build_tests()
        self.program = executable(with_llvm(artifacts) if compiler == "llvm" else artifacts)
        # Otherwise CubeCL would open the user's own store.
        (scratch / "cubecl.toml").write_text('[environment]\npath = { directory = "store" }\n')

    def run(self, test: str, message: Path) -> None:
        variables = self.variables | {"BURN_TILE_TUNE": "off", "BURN_TILE_MACHINE_CODE": str(message)}
        command = [str(self.program), "--ignored", "--exact", f"machine_code::{test}"]
        result = subprocess.run(command, env=variables, cwd=self.scratch, text=True, capture_output=True)
        if result.returncode:
            sys.exit(f"error: a launch was refused, or did not compile:\n{result.stdout}{result.stderr}")

    def ops(self) -> dict[str, list[Job]]:
        """Each name in the crate's table of ops, with the jobs that `--check` compiles for it."""
        self.run("list", answer := self.scratch / "ops.json")
        return {op: [Job.parse(op, it) for it in problems] for op, problems in json.loads(answer.read_text())}

    def export(self, jobs: dict[Path, Job]) -> None:
        """Leaves `launches.json` in each job's folder, and `N.source` for each launch."""
        listed = [{"folder": str(folder), **asdict(job)} for folder, job in jobs.items()]
        workers = min(os.cpu_count() or 1, len(listed))

        def work(nth: int) -> None:
            request = self.scratch / f"request-{nth}.json"
            request.write_text(json.dumps({"target": self.compiler, "jobs": listed[nth::workers]}))
            self.run("export", request)

        with ThreadPoolExecutor(workers) as pool:
            list(pool.map(work, range(workers)))
