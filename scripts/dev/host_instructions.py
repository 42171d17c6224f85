"""Splits the host's instructions for one warm launch between Burn, CubeCL and burn-tile.

It runs the programs of the `dispatch` benchmark under valgrind's callgrind, on x86-64. Unlike times, its counts do not
depend on the machine's load. Run it after `source scripts/env.sh`.
"""

import argparse
import json
import os
import re
import subprocess
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

BATCHES = {"product": 2, "llama": 4}
# No owner of a launch's work lies further up the stack than this.
CALLERS = 16

OURS, GENERATED, CUBECL, BURN, LEFT_OUT = "burn-tile", "generated for our kernels", "CubeCL", "Burn", "left out"
# The first that matches a function's name owns it. Any other function is charged to its nearest caller that has an owner.
OWNERS = [
    # Threads that wait for each other spin here, for as long as the scheduler lets them.
    (LEFT_OUT, r"custom_channel::(Server::(start|park|fetch)|DeviceClient::(enqueue|flush|pad_with_noops))"),
    (LEFT_OUT, r"^<?(compare|wgpu\w*|ash|cudarc)::"),
    # CubeCL's macros write the code that registers a kernel's arguments and keys it, and it lands in our crate.
    (GENERATED, r"^<?burn_tile::.*(LaunchArg>|CompilationArg|KernelMetadata>|::launch_unchecked$)"),
    (GENERATED, r"^<?burn_tile::.*::tile_\w+::Tile"),
    (OURS, r"^<?burn_tile::"),
    (CUBECL, r"^<?cube(cl|k)\w*::"),
    (BURN, r"^<?burn\w*::"),
]
# These hold shapes and hash tables, and serve all three as the standard library does.
SHARED = re.compile(r"^<?(cubecl_zspace|burn_std|burn_ir::(operation|tensor))::")


def build(profile: str) -> str:
    """The benchmark's executable."""
    manifest = Path(__file__).parents[2] / "Cargo.toml"
    command = ["cargo", "build", "--manifest-path", str(manifest), "--bench", "compare", "--profile", profile]
    command += ["--features", os.environ.get("BURN_TILE_FEATURES", ""), "--message-format", "json-render-diagnostics"]
    messages = map(json.loads, subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.splitlines())
    return str([it["executable"] for it in messages if it.get("executable")][-1])


def record(executable: str, program: str, output: Path) -> tuple[Path, int]:
    """Callgrind's profile of the program's warm batches, and how many launches they made."""
    command = ["valgrind", "--quiet", "--tool=callgrind", "--instr-atstart=no", f"--separate-callers={CALLERS}"]
    command += ["--fair-sched=yes", f"--callgrind-out-file={output}", executable, "worker"]
    requests = f"{json.dumps({'Warm': program})}\n{json.dumps({'Dispatch': BATCHES[program]})}\n"
    # Callgrind counts `rep movsb` as an instruction for each byte, so glibc is told to copy by vectors.
    variables = os.environ | {"BURN_TILE": "force", "GLIBC_TUNABLES": f"glibc.cpu.x86_rep_movsb_threshold={1 << 30}"}
    answers = subprocess.run(command, input=requests, env=variables, check=True, stdout=subprocess.PIPE, text=True)
    return Path(f"{output}.1"), json.loads(answers.stdout.splitlines()[-1])["launches"]


def stacks(profile: Path) -> Iterator[tuple[list[str], int]]:
    """Each function followed by its callers, with instructions that it ran itself."""
    names: dict[str, str] = {}
    stack: list[str] = []
    is_call = False
    for line in profile.read_text().splitlines():
        if named := re.match(r"(c?)fn=\((\d+)\) ?(.*)", line):
            name = names.setdefault(named[2], named[3])
            stack = stack if named[1] else name.split("'")
        elif line.startswith("calls="):
            is_call = True
        elif cost := re.fullmatch(r"[-+*\d]+ (\d+)", line):
            if not is_call:
                yield stack, int(cost[1])
            is_call = False


def charge(stack: list[str]) -> tuple[str, str]:
    """The nearest function that has an owner, after that owner. The driver's own threads have none."""
    for function in stack:
        for owner, pattern in OWNERS:
            if not SHARED.match(function) and re.search(pattern, function):
                return owner, function
    return LEFT_OUT, stack[-1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", choices=BATCHES, action="append", help="all, unless some are named")
    parser.add_argument("--profile", default="dev", help="Cargo's profile")
    parser.add_argument("--executable", help="a build of the benchmark, in place of building one")
    parser.add_argument("--functions", type=int, default=0, help="also list this many of each owner's functions")
    parser.add_argument("--keep", type=Path, help="a folder for callgrind's profiles")
    arguments = parser.parse_args()
    executable = arguments.executable or build(arguments.profile)
    for program in arguments.program or BATCHES:
        with tempfile.TemporaryDirectory() as scratch:
            profile, launches = record(executable, program, (arguments.keep or Path(scratch)) / program)
            costs: Counter[tuple[str, str]] = Counter()
            for stack, instructions in stacks(profile):
                costs[charge(stack)] += instructions
        print(f"{program}: instructions for each of {launches} launches")
        for owner in (BURN, CUBECL, GENERATED, OURS, LEFT_OUT):
            own = Counter({function: count for (whose, function), count in costs.items() if whose == owner})
            print(f"{own.total() // launches:9}  {owner}")
            for function, count in own.most_common(arguments.functions):
                print(f"{count // launches:17}  {function}")


if __name__ == "__main__":
    main()
