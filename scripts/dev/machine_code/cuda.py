"""From CUDA C++ or PTX to an H100's machine code, by the steps that CubeCL's runtime and the driver take."""

import ctypes
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from functools import cache
from pathlib import Path


@dataclass(frozen=True)
class Assembled:
    source: str
    listing: str
    # Whether `ptxas` warned that it runs each `wgmma` only when the last has ended.
    is_serialised: bool
    # The processor time that NVRTC took.
    seconds: float


def toolkit() -> Path:
    return Path(os.environ["BURN_TILE_CACHE"], "cuda/nvidia/cu13")


def run(tool: str, *arguments: str | Path) -> str:
    """What the tool prints, and then its warnings."""
    variables = os.environ | {"PATH": str(toolkit() / "bin")}
    result = subprocess.run([toolkit() / "bin" / tool, *arguments], env=variables, text=True, capture_output=True)
    if result.returncode:
        sys.exit(f"error: {tool} failed:\n{result.stderr}")
    return result.stdout + result.stderr


@cache
def nvrtc() -> ctypes.CDLL:
    ctypes.CDLL(str(toolkit() / "lib/libnvrtc-builtins.so.13.0"))
    return ctypes.CDLL(str(toolkit() / "lib/libnvrtc.so.13"))


def ptx_of(source: str) -> str:
    program = ctypes.c_void_p()

    def text(getter: str) -> str:
        size = ctypes.c_size_t()
        nvrtc()[f"{getter}Size"](program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        nvrtc()[getter](program, buffer)
        return buffer.value.decode()

    includes = [f"--include-path={toolkit() / folder}" for folder in ("include", "include/cccl")]
    options = [it.encode() for it in ["--gpu-architecture=sm_90a", *includes]]
    nvrtc().nvrtcCreateProgram(ctypes.byref(program), source.encode(), None, 0, None, None)
    if nvrtc().nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * len(options))(*options)):
        sys.exit(f"error: NVRTC failed:\n{text('nvrtcGetProgramLog')}")
    return text("nvrtcGetPTX")


def timed(source: str) -> tuple[str, float]:
    """The PTX, and the processor time that NVRTC took over it."""
    start = time.thread_time()
    return ptx_of(source), time.thread_time() - start


def assemble(source: str, is_ptx: bool, stem: Path) -> Assembled:
    """Writes `stem` with the suffixes of each form."""
    ptx, cubin = stem.with_suffix(".ptx"), stem.with_suffix(".cubin")
    if not is_ptx:
        stem.with_suffix(".cu").write_text(source)
    text, seconds = (source, 0.0) if is_ptx else timed(source)
    ptx.write_text(text)
    warnings = run("ptxas", "--gpu-name=sm_90a", ptx, "-o", cubin)
    listing = run("cuobjdump", "--dump-resource-usage", "--dump-sass", cubin)
    stem.with_suffix(".sass").write_text(listing)
    return Assembled(source, listing, "serialized" in warnings, seconds)
