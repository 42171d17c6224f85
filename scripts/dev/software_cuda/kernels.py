"""The kernels, in Triton's language. Triton chooses all their instructions, layouts and barriers."""

import triton.language as tl
from triton.language.extra import libdevice


def product(
    a: tl.tensor,
    b: tl.tensor,
    c: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    TURNS_A: tl.constexpr,
    TURNS_B: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * 64 + tl.arange(0, 64)[:, None]
    columns = tl.program_id(1) * 64 + tl.arange(0, 64)[None, :]
    sums = tl.zeros((64, 64), tl.float32)
    for start in range(0, k, DEPTH):
        across, down = start + tl.arange(0, DEPTH)[None, :], start + tl.arange(0, DEPTH)[:, None]
        left = tl.load(a + (across * m + rows if TURNS_A else rows * k + across), (rows < m) & (across < k), 0.0)
        right = tl.load(b + (columns * k + down if TURNS_B else down * n + columns), (columns < n) & (down < k), 0.0)
        sums = tl.dot(left, right, sums)
    tl.store(c + rows * n + columns, sums, (rows < m) & (columns < n))


def product_by_tma(
    a: tl.tensor, b: tl.tensor, c: tl.tensor, share: tl.tensor, SIDE: tl.constexpr, ADDS: tl.constexpr
) -> None:
    """Each program along the third axis takes `share` of K."""
    row, column, first = tl.program_id(0) * 64, tl.program_id(1) * SIDE, tl.program_id(2) * share
    sums = tl.zeros((64, SIDE), tl.float32)
    for start in range(first, first + share, SIDE):
        sums = tl.dot(a.load([row, start]), b.load([start, column]), sums)
    if ADDS:
        c.atomic_add([row, column], sums)
    else:
        c.store([row, column], sums.to(tl.float16))


def attention(
    queries: tl.tensor, keys: tl.tensor, values: tl.tensor, out: tl.tensor, length: tl.tensor, scale: tl.tensor
) -> None:
    """Heads have 64 features, and the weights are powers of 2."""
    tile = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    own = tl.program_id(0) * 64 * 64 + tile
    query = tl.load(queries + own)
    peak, total = tl.full((64,), -1e30, tl.float32), tl.zeros((64,), tl.float32)
    sums = tl.zeros((64, 64), tl.float32)
    for start in range(0, length, 64):
        scores = tl.dot(query, tl.trans(tl.load(keys + start * 64 + tile))) * scale
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        sums = tl.dot(weights.to(tl.float16), tl.load(values + start * 64 + tile), sums * decay[:, None])
        peak, total = new_peak, total * decay + tl.sum(weights, 1)
    tl.store(out + own, (sums / total[:, None]).to(tl.float16))


def functions(source: tl.tensor, target: tl.tensor) -> None:
    """LLVM links these from libdevice, as it does under CubeCL's LLVM compiler."""
    places = tl.arange(0, 128)
    x = tl.load(source + places)
    tl.store(target + places, libdevice.erf(x))
    tl.store(target + places + 128, libdevice.exp(x))
    tl.store(target + places + 256, libdevice.log(x))
    tl.store(target + places + 384, libdevice.tanh(x))
    tl.store(target + places + 512, libdevice.pow(x, x))
    tl.store(target + places + 640, libdevice.sin(x * 1073741824.0))


def narrow(source: tl.tensor, target: tl.tensor) -> None:
    places = tl.arange(0, 1024)
    tl.store(target + places, tl.load(source + places).to(target.dtype.element_ty))
