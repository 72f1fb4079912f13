"""Compiles the device, once for each version of its sources and of torch."""

import hashlib
import os
import subprocess
import sys
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

SOURCES = Path(__file__).resolve().parent
TORCH = Path(find_spec("torch").origin).parent


def is_possible():
    """Whether torch is a build for Linux with no accelerator, whose place the device can take."""
    others = (TORCH / "lib" / f"libtorch_{name}.so" for name in ("cuda", "hip", "xpu"))
    return sys.platform == "linux" and not any(map(Path.exists, others))


def build():
    """Returns the path of the library."""
    command = [os.environ.get("CXX", "c++"), "-std=c++20", "-O0", "-w", "-shared", "-fPIC"]
    command += [SOURCES / "device.cpp", f"-I{TORCH}/include", f"-L{TORCH}/lib"]
    command += ["-ltorch_cpu", "-lc10", f"-Wl,-rpath,{TORCH}/lib"]
    key = hashlib.sha256(f"{version('torch')} {command}".encode())
    for source in sorted([*SOURCES.glob("*.h"), *SOURCES.glob("*.cpp")]):
        key.update(source.read_bytes())
    library = SOURCES.parents[1] / "build" / "emulated_cuda" / f"{key.hexdigest()[:16]}.so"
    if not library.exists():
        print("Compiling the emulated GPU", file=sys.stderr, flush=True)
        library.parent.mkdir(parents=True, exist_ok=True)
        partial = library.with_suffix(f".{os.getpid()}")
        subprocess.run([*command, "-o", partial], check=True)
        partial.replace(library)
    return library


if __name__ == "__main__" and is_possible():
    build()
