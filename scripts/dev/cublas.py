"""Times the rows of a `products` benchmark with PyTorch (cuBLAS) on the same GPU, and prints both."""

import argparse
import csv
import math
import statistics
import sys
import time
from collections import defaultdict
from pathlib import Path

import torch

DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
E4M3 = torch.float8_e4m3fn
# These follow benches/compare, so that both sides are measured alike.
BATCH_SECONDS = 0.03
BATCH_BYTES = 1 << 30
REPLAY_SECONDS = 0.01
REPLAYED_CALLS = 16
ROTATION_BYTES = 128 << 20
MAX_COPIES = 8


def seconds(row: dict[str, str], device: torch.device, rounds: int, replays: bool, fp8: str | None) -> float:
    extents, layout = row["problem"].split()
    m, n, k = map(int, extents.split("x"))
    dtype = DTYPES[row["dtype"]]
    bound = 3**0.5 / k**0.25

    def operand(rows: int, columns: int, letter: str) -> torch.Tensor:
        shape = (columns, rows) if letter == "T" else (rows, columns)
        stored = torch.empty(shape, dtype=dtype, device=device).uniform_(-bound, bound)
        return stored.T if letter == "T" else stored

    copies = min(-(-ROTATION_BYTES // ((m + n) * k * dtype.itemsize)), MAX_COPIES)
    operands = [(operand(m, k, layout[0]), operand(k, n, layout[1])) for _ in range(copies)]
    bias = operand(1, n, "N")

    scales = [torch.ones((), device=device)] * 2
    if fp8:
        stored = [(lhs.contiguous(), rhs.T.contiguous().T) for lhs, rhs in operands]
        operands = [((lhs / bound * 448).to(E4M3), (rhs / bound * 448).to(E4M3)) for lhs, rhs in stored]
    if fp8 == "blocks":
        scales = [torch.ones(k // 128, m, device=device).T, torch.ones(n // 128, k // 128, device=device).T]

    def call(lhs: torch.Tensor, rhs: torch.Tensor) -> torch.Tensor:
        if fp8:
            return torch._scaled_mm(lhs, rhs, scales[0], scales[1], out_dtype=dtype, use_fast_accum=False)
        return lhs @ rhs if row["epilogue"] == "none" else torch.nn.functional.gelu(torch.addmm(bias, lhs, rhs))

    def batch(calls: int) -> float:
        torch.get_device_module(device).synchronize()
        start = time.perf_counter()
        results = [call(*operands[turn % copies]) for turn in range(calls)]
        torch.get_device_module(device).synchronize()
        return (time.perf_counter() - start) / len(results)

    batch(2)
    most = BATCH_BYTES // (m * n * dtype.itemsize)
    if not replays:
        calls = max(min(int(BATCH_SECONDS / batch(1)), most), 2)
        return statistics.median(batch(calls) for _ in range(rounds))

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = [call(*operands[turn % copies]) for turn in range(max(min(REPLAYED_CALLS, most // 4), 2))]

    def replayed(times: int) -> float:
        start = time.perf_counter()
        for _ in range(times):
            graph.replay()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / times

    times = math.ceil(REPLAY_SECONDS / replayed(1))
    return statistics.median(min(replayed(times) for _ in range(3)) for _ in range(rounds)) / len(results)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path, help="the file that `products --csv` wrote")
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--no-tf32", action="store_true", help="for a runtime on which Burn has no tf32, such as Vulkan")
    parser.add_argument("--replay", action="store_true", help="time replayed graphs, for a table that was made so")
    parser.add_argument("--fp8", choices=["tensor", "blocks"], help="for a table of bare products that was made so")
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()
    if arguments.device.type == "cuda" and not torch.cuda.is_available():
        sys.exit("PyTorch finds no CUDA device")

    torch.backends.cuda.matmul.allow_tf32 = not arguments.no_tf32
    # Tile kernels keep partial sums in f32.
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
    name = torch.cuda.get_device_name(arguments.device) if arguments.device.type == "cuda" else arguments.device
    print(f"PyTorch {torch.__version__} on {name}, tf32 {'off' if arguments.no_tf32 else 'on'}")
    print("suite,problem,dtype,epilogue,pytorch_ms,tile_ms,speedup")
    speedups: dict[str, list[float]] = defaultdict(list)
    with arguments.table.open(newline="") as table:
        for row in csv.DictReader(table):
            theirs = 1e3 * seconds(row, arguments.device, arguments.rounds, arguments.replay, arguments.fp8)
            ours = float(row["tile_ms"])
            speedups[f"{row['suite']} {row['dtype']}, epilogue {row['epilogue']}"].append(theirs / ours)
            labels = [row[column] for column in ("suite", "problem", "dtype", "epilogue")]
            print(*labels, f"{theirs:.4f}", ours, f"{theirs / ours:.2f}", sep=",", flush=True)
    for group, ratios in speedups.items():
        print(f"{group}: {statistics.geometric_mean(ratios):.2f}x PyTorch (geometric mean)")


if __name__ == "__main__":
    main()
