"""The benchmark's products, and what the code of each launch that `--check` compiles must keep to."""

import csv
from statistics import median

from . import cuda
from .counts import PROCESSORS, Counts
from .exporter import ROOT, Job

# The fewest instructions for each matrix one from `triton_attention.py`, by the size of a head.
TRITON = {64: 4.55, 128: 3.72}
# The same for its products of 4096x4096x4096 with `wgmma`, from `triton_products.py`.
TRITON_WGMMA = 1.03
TRITON_FP8 = 2.23


def benchmark_jobs(compiler: str) -> list[Job]:
    with (ROOT / "benches/shapes.csv").open() as shapes:
        rows = [row for row in csv.DictReader(shapes) if row["scale"] == "gpu"]
    dtypes = ["f16", "f32"] if compiler == "radv" else ["f16", "bf16", "f32"]
    extents = [((int(row["m"]), int(row["n"]), int(row["k"])), row["layout"]) for row in rows]
    return [Job("matmul", dtype, *shape) for shape in extents for dtype in dtypes]


def faults(compiler: str, job: Job, counts: Counts, is_main: bool, cubes: int) -> list[str]:
    # Outside the loop, NVIDIA's assembler may park a value or two to fit one more cube.
    # The keys' gradients with heads of 128 keep 192 registers of sums and operands, and reload two others in each step.
    is_crowded = not is_main and (job.op, job.extents[1]) == ("attention", 128)
    rules = {"a spill in the loop": counts.spills_in_loop <= (2 if is_crowded else 0)}
    side, is_half = min(job.extents[:2]), job.dtype != "f32"
    if is_main and job.op == "matmul":
        if side > 1 and (is_half or (side >= 128 and compiler != "radv")):
            rules["no matrix instructions"] = counts.has_matrix_instructions
        if compiler != "radv" and job in benchmark_jobs(compiler):
            rules |= h100_rules(side, is_half, counts)
        if compiler == "cpp" and job in benchmark_jobs(compiler) and is_half and side >= 128:
            rules["no wgmma"] = counts.has_wgmma
            rules["a tenth of the multiprocessors idle"] = cubes >= 0.9 * PROCESSORS
        if compiler == "cpp" and is_half and side >= 1024:
            rules["over 1.1 times Triton's instructions"] = counts.instructions <= 1.1 * TRITON_WGMMA
    if is_main and job.op.startswith("fp8-matmul"):
        rules["no wgmma"] = counts.has_wgmma
        rules["over 1.25 times Triton's instructions"] = counts.instructions <= 1.25 * TRITON_FP8
        rules["a spill"] = counts.spilled == 0
    if is_main and job.op in ("mixed-linear", "experts"):
        rules["no matrix instructions"] = counts.has_matrix_instructions
    if is_main and compiler != "radv" and job.op == "q4-matmul":
        rules["over 4 instructions a weight"] = counts.instructions <= 4.0
        rules["a spill"] = counts.spilled == 0
    if is_main and compiler != "radv" and job.op == "q4k-matmul" and side == 1:
        # The count is for each multiply-add, and a block of 32 weights takes up to three more of those for its minimum.
        rules["over 5 instructions a weight"] = counts.instructions * 35 / 32 <= 5.0
        rules["a spill"] = counts.spilled == 0
    if is_main and compiler == "cpp" and job.op == "attention":
        rules["over 1.25 times Triton's instructions"] = counts.instructions <= 1.25 * TRITON[job.extents[1]]
        rules["a spill"] = counts.spilled == 0
    return [fault for fault, holds in rules.items() if not holds]


def slow_compiles(slowest: dict[Job, cuda.Assembled]) -> list[str]:
    """The 4096x4096x4096 product counts in its slowest type. A kernel that looks slow is timed again, in turns with that."""
    squares = [kernel for job, kernel in slowest.items() if (job.op, job.extents) == ("matmul", (4096, 4096, 4096))]
    square = max(squares, key=lambda it: it.seconds)

    def ratio(kernel: cuda.Assembled) -> float:
        return median(cuda.timed(kernel.source)[1] / cuda.timed(square.source)[1] for _ in range(3))

    ratios = {job: ratio(kernel) for job, kernel in slowest.items() if kernel.seconds > 3 * square.seconds}
    return [f"{job} takes NVRTC {it:.1f} times as long as the square product" for job, it in ratios.items() if it > 3]


def h100_rules(side: int, is_half: bool, counts: Counts) -> dict[str, bool]:
    """`side` is the smaller of M and N."""
    if side == 1:
        return {"loads under 16 B": counts.narrowest_load == 16, "under 32 KiB in flight": counts.in_flight >= 32 << 10}
    if not is_half:
        return (
            {"over 3.0 instructions": counts.instructions <= 3.0, "a spill": counts.spilled == 0} if side >= 128 else {}
        )
    if side < 128:
        most = 4.0 if side > 16 else 6.0
        return {f"over {most} instructions": counts.instructions <= most}
    return {
        "over 2.5 instructions": counts.instructions <= 2.5,
        "over 0.5 integer instructions": counts.integers <= 0.5,
        "loads overlap under a quarter of the step": counts.overlap >= 0.25,
        "a spill": counts.spilled == 0,
        # A `wgmma` runs beside its warps, and so needs no others to hide its waits.
        "under 8 warps": counts.warps >= 8 or counts.has_wgmma,
    }
