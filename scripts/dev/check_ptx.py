"""Compiles CUDA sources for sm_90 with NVRTC, and checks each PTX against the plan in its file's name."""

import argparse
import ctypes
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from os import cpu_count
from pathlib import Path


class Nvrtc:
    def __init__(self, toolkit: Path) -> None:
        ctypes.CDLL(str(toolkit / "lib/libnvrtc-builtins.so.13.0"))
        self.library = ctypes.CDLL(str(toolkit / "lib/libnvrtc.so.13"))
        includes = [f"--include-path={toolkit / folder}" for folder in ("include", "include/cccl")]
        self.options = [it.encode() for it in ["--gpu-architecture=sm_90a", "--ptxas-options=-v", *includes]]

    def compile(self, source: Path) -> tuple[str, str]:
        """The PTX, and the assembler's account of registers and spills."""
        program = ctypes.c_void_p()
        self.library.nvrtcCreateProgram(ctypes.byref(program), source.read_bytes(), None, 0, None, None)
        options = (ctypes.c_char_p * len(self.options))(*self.options)
        failed = self.library.nvrtcCompileProgram(program, len(options), options)
        log = self.text(program, "nvrtcGetProgramLog")
        if failed:
            sys.exit(f"{source.stem} does not compile:\n{log}")
        return self.text(program, "nvrtcGetPTX"), log

    def text(self, program: ctypes.c_void_p, getter: str) -> str:
        size = ctypes.c_size_t()
        self.library[f"{getter}Size"](program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        self.library[getter](program, buffer)
        return buffer.value.decode()


def faults(name: str, ptx: str, log: str) -> list[str]:
    def has(pattern: str) -> bool:
        return re.search(pattern, ptx) is not None

    _, element, extents, *_ = name.split()
    # A product with one row or column does no more arithmetic than it loads.
    is_vector = "1" in extents.split("x")
    wide_loads = has(r"ld\.global[.\w:]*\.(v4\.[fbu]32|v2\.[fbu]64)")
    (registers,), (stack,) = (re.findall(rf"(\d+) {what}", log) for what in ("registers", "bytes stack frame"))
    # With registers to spare, the assembler still parks a value or two if that fits one more cube.
    allowed_stack = 16 if int(registers) < 255 else 0
    rules = {
        "no bulk or 16-byte loads": has(r"cp\.async\.bulk\.tensor") if "tma:" in name else wide_loads,
        "no matrix instructions": has(r"mma\.sync") or ("matrix" not in name and (element == "f32" or is_vector)),
        "float atomics do not follow the plan": has(r"\b(atom|red)\.[.\w]*f32") == ("atomic:" in name),
        "a counter does not follow the plan": has(r"\b(atom|red)\.[.\w]*u32") == ("stream-k:" in name),
        "local memory": not has(r"\.local\b"),
        "spilled registers": int(stack) <= allowed_stack,
    }
    return [fault for fault, holds in rules.items() if not holds]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("toolkit", type=Path, help="the folder with NVRTC's lib and include")
    parser.add_argument("sources", type=Path, help="a folder of `PROBLEM PLAN.cu` files")
    arguments = parser.parse_args()
    sources = sorted(arguments.sources.glob("*.cu"))
    if not sources:
        sys.exit(f"{arguments.sources} has no .cu files")

    # Many problems share a kernel.
    texts = {source.read_text(): source for source in sources}
    with ThreadPoolExecutor(cpu_count()) as pool:
        compiled = dict(zip(texts, pool.map(Nvrtc(arguments.toolkit).compile, texts.values())))
    failures = 0
    for source in sources:
        ptx, log = compiled[source.read_text()]
        found = faults(source.stem, ptx, log)
        failures += bool(found)
        print(source.stem, *re.findall(r"\d+ registers", log), "; ".join(found) or "ok", sep=": ")
    print(f"{len(sources) - failures} of {len(sources)} plans pass, in {len(texts)} kernels")
    sys.exit(1 if failures else 0)


if __name__ == "__main__":
    main()
