"""Counts the machine code of Triton's `wgmma` products, which the budgets of ours come from. It needs no GPU.

Run it as `triton_attention.py`.
"""

import tempfile
from pathlib import Path

import triton
import triton.language as tl
from machine_code import counts, cuda
from triton.backends.compiler import GPUTarget


def product(
    lhs: tl.tensor,
    rhs: tl.tensor,
    out: tl.tensor,
    side: tl.tensor,
    columns: tl.constexpr,
    depth: tl.constexpr,
    short_sum: tl.constexpr,
) -> None:
    """Square operands that run along K, in whole tiles of 128 rows."""
    down = tl.program_id(0) * 128 + tl.arange(0, 128)[:, None]
    across = tl.program_id(1) * columns + tl.arange(0, columns)[None, :]
    left, right = lhs + down * side + tl.arange(0, depth)[None, :], rhs + across * side + tl.arange(0, depth)[:, None]
    sums = tl.zeros((128, columns), tl.float32)
    for _ in range(0, side, depth):
        sums = tl.dot(tl.load(left), tl.load(right), sums, max_num_imprecise_acc=short_sum)
        left, right = left + depth, right + depth
    tl.store(out + down * side + across, sums.to(tl.float16))


def main() -> None:
    for element, columns, depth, short_sum in [("fp16", 256, 64, 0), ("fp8e4nv", 128, 128, 128), ("fp8e4nv", 256, 128, 128)]:
        constants = {"columns": columns, "depth": depth, "short_sum": short_sum}
        signature = {"lhs": f"*{element}", "rhs": f"*{element}", "out": "*fp16", "side": "i32"}
        aligned = {(index,): [["tt.divisibility", 16]] for index in range(4)}
        signature |= dict.fromkeys(constants, "constexpr")
        source = triton.compiler.ASTSource(triton.jit(product), signature, constants, aligned)
        built = triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": 8, "num_stages": 4, "ptx_version": 90})
        with tempfile.TemporaryDirectory() as folder:
            listing = cuda.assemble(built.asm["ptx"], True, Path(folder, "product")).listing
        print(f"{element}, 128x{columns}x{depth}: {counts.of_sass(listing, 1024, 256, built.metadata.shared).summary}")


main()
