"""The calls to `libcuda` that the checks make."""

import ctypes
from collections.abc import Sequence
from ctypes import byref, c_uint32, c_uint64, c_void_p
from typing import Any

import numpy as np

Array = Any
# The values of `CUtensorMapDataType`, by Triton's names for the types.
MAP_ELEMENTS = {"fp16": 6, "fp32": 7}
MAX_DYNAMIC_SHARED_SIZE_BYTES = 8


class DriverError(Exception):
    pass


class Context:
    """The first card's context. The driver reads its settings when the first of these is made."""

    def __init__(self) -> None:
        self.library = ctypes.CDLL("libcuda.so")
        context = c_void_p()
        self.call("cuInit", 0)
        self.call("cuDevicePrimaryCtxRetain", byref(context), 0)
        self.call("cuCtxSetCurrent", context)

    def call(self, name: str, *arguments: object) -> None:
        if status := getattr(self.library, name)(*arguments):
            raise DriverError(f"{name} gave the error {status}")

    def upload(self, array: Array) -> c_uint64:
        address, array = c_uint64(), np.ascontiguousarray(array)
        self.call("cuMemAlloc_v2", byref(address), c_uint64(array.nbytes))
        self.call("cuMemcpyHtoDAsync_v2", address, c_void_p(array.ctypes.data), c_uint64(array.nbytes), None)
        return address

    def download(self, address: c_uint64, like: Array) -> Array:
        array = np.empty_like(like)
        self.call("cuMemcpyDtoHAsync_v2", c_void_p(array.ctypes.data), address, c_uint64(array.nbytes), None)
        return array

    def tensor_map(self, address: c_uint64, matrix: Array, element: str, box: Sequence[int], swizzle: int) -> object:
        room = ctypes.create_string_buffer(128 + 64)
        aligned = (ctypes.c_char * 128).from_buffer(room, -ctypes.addressof(room) % 64)
        extents, strides = (c_uint64 * 2)(*reversed(matrix.shape)), (c_uint64 * 1)(matrix.strides[0])
        boxes, steps = (c_uint32 * 2)(*reversed(box)), (c_uint32 * 2)(1, 1)
        layout = (extents, strides, boxes, steps, 0, swizzle, 0, 0)
        self.call("cuTensorMapEncodeTiled", aligned, MAP_ELEMENTS[element], 2, address, *layout)
        return aligned

    def launch(
        self, ptx: str, name: str, grid: tuple[int, int, int], threads: int, shared: int, arguments: Sequence[Any]
    ) -> None:
        module, function = c_void_p(), c_void_p()
        self.call("cuModuleLoadData", byref(module), ptx.encode())
        self.call("cuModuleGetFunction", byref(function), module, name.encode())
        self.call("cuFuncSetAttribute", function, MAX_DYNAMIC_SHARED_SIZE_BYTES, shared)
        pointers = (c_void_p * len(arguments))(*map(ctypes.addressof, arguments))
        self.call("cuLaunchKernel", function, *grid, threads, 1, 1, shared, None, pointers, None)
