"""Counts the machine code of a flash attention in Triton, which attention's budgets come from. It needs no GPU.

Triton compiles it for sm_80, where it takes `mma.sync`, and it is then assembled for an H100 as our kernels are.

    pip install triton numpy
    scripts/dev/machine-code.sh 16x16x16  # fetches the assembler
    BURN_TILE_CACHE=~/.cache/burn-tile python3 scripts/dev/triton_attention.py
"""

import tempfile
from pathlib import Path

import triton
import triton.language as tl
from machine_code import counts, cuda
from triton.backends.compiler import GPUTarget


def attention(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,
    length: tl.tensor,
    scale: tl.tensor,
    size: tl.constexpr,
    rows: tl.constexpr,
    keys: tl.constexpr,
) -> None:
    """The keys before the diagonal, which take no mask. That is the loop that both sides are judged by."""
    head, top = tl.program_id(1) * length * size, tl.program_id(0) * rows
    features = tl.arange(0, size)[None, :]
    own = head + (top + tl.arange(0, rows))[:, None] * size + features
    streamed = head + tl.arange(0, keys)[:, None] * size + features
    queries = tl.load(q + own)
    greatest, total = tl.full((rows,), -1e38, tl.float32), tl.zeros((rows,), tl.float32)
    sums = tl.zeros((rows, size), tl.float32)
    for first in range(0, top, keys):
        products = tl.dot(queries, tl.trans(tl.load(k + streamed + first * size)))
        grown = tl.maximum(greatest, tl.max(products, 1) * scale)
        weights, shrink = tl.math.exp2(products * scale - grown[:, None]), tl.math.exp2(greatest - grown)
        total = total * shrink + tl.sum(weights, 1)
        sums = tl.dot(weights.to(tl.float16), tl.load(v + streamed + first * size), sums * shrink[:, None])
        greatest = grown
    tl.store(out + own, (sums / total[:, None]).to(tl.float16))


def main() -> None:
    for size, rows, keys, warps in [(64, 128, 64, 4), (64, 128, 128, 8), (128, 128, 64, 8), (128, 128, 32, 4)]:
        constants = {"size": size, "rows": rows, "keys": keys}
        signature = dict.fromkeys(["q", "k", "v", "out"], "*fp16") | {"length": "i32", "scale": "fp32"}
        aligned = {(index,): [["tt.divisibility", 16]] for index in range(5)}
        signature |= dict.fromkeys(constants, "constexpr")
        source = triton.compiler.ASTSource(triton.jit(attention), signature, constants, aligned)
        built = triton.compile(source, GPUTarget("cuda", 80, 32), {"num_warps": warps, "num_stages": 3, "ptx_version": 90})
        with tempfile.TemporaryDirectory() as folder:
            listing = cuda.assemble(built.asm["ptx"], True, Path(folder, "attention")).listing
        found = counts.of_sass(listing, 1024, 32 * warps, built.metadata.shared)
        print(f"heads of {size}, {rows} queries by {keys} keys, {warps} warps: {found.summary}")


main()
