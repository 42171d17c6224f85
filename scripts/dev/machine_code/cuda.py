"""From CUDA C++ or PTX to an H100's machine code, by the steps that CubeCL's runtime and the driver take."""

import ctypes
import os
import subprocess
import sys
from functools import cache
from pathlib import Path


def toolkit() -> Path:
    return Path(os.environ["CUDA_PATH"])


def run(tool: str, *arguments: str | Path) -> str:
    variables = os.environ | {"PATH": str(toolkit() / "bin")}
    result = subprocess.run([toolkit() / "bin" / tool, *arguments], env=variables, text=True, capture_output=True)
    if result.returncode:
        sys.exit(f"error: {tool} failed:\n{result.stderr}")
    return result.stdout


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


def assemble(source: str, is_ptx: bool, stem: Path) -> str:
    """Writes `stem` with the suffixes of each form, and returns the listing."""
    ptx, cubin = stem.with_suffix(".ptx"), stem.with_suffix(".cubin")
    if not is_ptx:
        stem.with_suffix(".cu").write_text(source)
    ptx.write_text(source if is_ptx else ptx_of(source))
    run("ptxas", "--gpu-name=sm_90a", ptx, "-o", cubin)
    listing = run("cuobjdump", "--dump-resource-usage", "--dump-sass", cubin)
    stem.with_suffix(".sass").write_text(listing)
    return listing
