"""Runs each kernel on the driver, and compares its result with numpy's. Each function says whether they agree."""

import math
from collections.abc import Callable
from ctypes import c_float, c_int32, c_uint64
from dataclasses import dataclass
from typing import Any

import numpy as np
import triton
from triton.backends.compiler import GPUTarget

from . import kernels
from .cuda import Array, Context

CAPABILITIES = {"t4": 75, "a100": 80, "rtx4090": 89, "h100": 90, "rtx5090": 120}
# Left to itself, Triton writes a later version of PTX than the driver of CUDA 13.0 reads.
OPTIONS = {"num_warps": 4, "num_stages": 3, "ptx_version": 87}
# No extent is a multiple of a tile's, so every edge is ragged.
M, N, K = 80, 112, 336


@dataclass
class Bench:
    context: Context
    card: str
    # Sees each kernel's PTX, and may change it.
    edit: Callable[[str], str]

    def compile(self, kernel: Callable[..., None], types: dict[str, str], **constants: int) -> Any:
        aligned = {(nth,): [["tt.divisibility", 16]] for nth, name in enumerate(types.values()) if name[0] in "*i"}
        signature = types | dict.fromkeys(constants, "constexpr")
        source = triton.compiler.ASTSource(triton.jit(kernel), signature, constants, aligned)
        return triton.compile(source, GPUTarget("cuda", CAPABILITIES[self.card], 32), OPTIONS)

    def launch(self, compiled: Any, grid: tuple[int, int, int], *arguments: object) -> None:
        # Triton gives every kernel two more pointers, to scratch memory that these kernels do not use.
        every = [*arguments, c_uint64(), c_uint64()]
        threads, shared = 32 * compiled.metadata.num_warps, compiled.metadata.shared
        self.context.launch(self.edit(compiled.asm["ptx"]), compiled.name, grid, threads, shared, every)


def fp8_values(element: str) -> Array:
    """The finite values from 0 up, each at the index of its code."""
    mantissa, bias, count = {"fp8e4nv": (3, 7, 127), "fp8e5": (2, 15, 124)}[element]
    exponents, steps = np.divmod(np.arange(count), 1 << mantissa)
    return ((exponents > 0) + steps / (1 << mantissa)) * 2.0 ** (np.maximum(exponents, 1) - bias)


def encode(values: Array, element: str) -> Array:
    """FP8 takes the nearest code. The other types must hold the values exactly."""
    if element.startswith("fp8"):
        codes = np.abs(np.abs(values)[..., None] - fp8_values(element)).argmin(-1)
        return (codes + 128 * (values < 0)).astype(np.uint8)
    if element == "bf16":
        return (values.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)
    return values.astype({"fp16": np.float16, "fp32": np.float32}[element])


def factors() -> tuple[Array, Array]:
    """Small integers, whose products are exact in every type and every order."""
    random = np.random.default_rng(1)
    return random.integers(-4, 5, (M, K)), random.integers(-4, 5, (K, N))


def product(bench: Bench, element: str, layout: str) -> bool:
    """`layout` has a T for each operand that is stored transposed."""
    (a, b), (turns_a, turns_b) = factors(), (letter == "T" for letter in layout)
    types = {"a": f"*{element}", "b": f"*{element}", "c": "*fp32", "m": "i32", "n": "i32", "k": "i32"}
    depth = 64 if element.startswith("fp8") else 32
    compiled = bench.compile(kernels.product, types, TURNS_A=turns_a, TURNS_B=turns_b, DEPTH=depth)
    poison = np.full((M, N), np.nan, np.float32)
    stored = encode(a.T if turns_a else a, element), encode(b.T if turns_b else b, element), poison
    addresses = [bench.context.upload(matrix) for matrix in stored]
    bench.launch(compiled, (2, 2, 1), *addresses, *map(c_int32, (M, N, K)))
    return bool((bench.context.download(addresses[2], poison) == a @ b).all())


def product_by_tma(bench: Bench, side: int, splits: int) -> bool:
    """The operands' swizzle spans `side` halves. With several splits, TMA adds their tiles into the result."""
    (a, b), elements = factors(), ("fp16", "fp16", "fp32" if splits > 1 else "fp16")
    boxes = (64, side), (side, side), (64, side)
    types = {name: f"tensordesc<{it}[{rows},{columns}]>" for name, it, (rows, columns) in zip("abc", elements, boxes)}
    compiled = bench.compile(kernels.product_by_tma, types | {"share": "i32"}, SIDE=side, ADDS=splits > 1)
    ones = encode(np.ones((M, N)), elements[2])
    stored = encode(a, "fp16"), encode(b, "fp16"), ones
    addresses = [bench.context.upload(matrix) for matrix in stored]
    arguments: list[object] = []
    for address, matrix, element, wanted in zip(addresses, stored, elements, compiled.metadata.tensordesc_meta):
        tensor_map = bench.context.tensor_map(address, matrix, element, wanted["block_size"], wanted["swizzle"])
        arguments += [tensor_map, *map(c_int32, matrix.shape), c_uint64(matrix.shape[1]), c_uint64(1)]
    share = triton.cdiv(K, side * splits) * side
    bench.launch(compiled, (2, triton.cdiv(N, side), splits), *arguments, c_int32(share))
    return bool((bench.context.download(addresses[2], ones) == a @ b + (splits > 1)).all())


def attention(bench: Bench) -> bool:
    length, scale = 192, 0.25
    inputs = np.random.default_rng(2).standard_normal((3, length, 64)).astype(np.float16)
    types = dict.fromkeys(["queries", "keys", "values", "out"], "*fp16") | {"length": "i32", "scale": "fp32"}
    poison = np.full_like(inputs[0], np.nan)
    addresses = [bench.context.upload(matrix) for matrix in (*inputs, poison)]
    bench.launch(
        bench.compile(kernels.attention, types), (length // 64, 1, 1), *addresses, c_int32(length), c_float(scale)
    )

    queries, keys, values = inputs.astype(np.float64)
    weights = np.exp2(queries @ keys.T * scale)
    weights /= weights.sum(1, keepdims=True)
    # Each weight is rounded to f16 once, and so is the result.
    tolerance = np.finfo(np.float16).eps * (weights @ np.abs(values))
    return bool((np.abs(bench.context.download(addresses[3], poison) - weights @ values) <= tolerance).all())


def functions(bench: Bench, element: str) -> bool:
    """The sine's arguments are so large that its reduction needs a table, local memory and wide products."""
    values = np.exp2(np.linspace(-20, 4, 128)).astype({"fp32": np.float32, "fp64": np.float64}[element])
    x = values.astype(np.float64)
    expected = np.stack([np.vectorize(math.erf)(x), np.exp(x), np.log(x), np.tanh(x), x**x, np.sin(x * 2.0**30)])
    poison = np.full(expected.shape, np.nan, values.dtype)
    source, target = bench.context.upload(values), bench.context.upload(poison)
    bench.launch(
        bench.compile(kernels.functions, dict.fromkeys(["source", "target"], f"*{element}")), (1, 1, 1), source, target
    )
    # NVIDIA allows none of these functions an error of more than 4 units in the last place.
    tolerance = 4 * np.finfo(values.dtype).eps * np.abs(expected)
    return bool((np.abs(bench.context.download(target, poison) - expected) <= tolerance).all())


def narrow(bench: Bench, element: str) -> bool:
    """The values reach from below the smallest subnormal to beyond the greatest number."""
    random = np.random.default_rng(3)
    values = (random.choice([-1, 1], 1024) * np.exp2(random.uniform(-19, 18, 1024))).astype(np.float32)
    expected = encode(values, element)
    source, target = bench.context.upload(values), bench.context.upload(~expected)
    bench.launch(bench.compile(kernels.narrow, {"source": "*fp32", "target": f"*{element}"}), (1, 1, 1), source, target)
    return bool((bench.context.download(target, expected) == expected).all())
