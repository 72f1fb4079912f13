"""The compiled core. Everything else about the package is in pyproject.toml."""

import sys
from glob import glob

from setuptools import Extension, setup

core = Extension(
    "tensorstore_fmt.runtime._compiled",
    sources=sorted(glob("tensorstore_fmt/runtime/c/*.c")),
    depends=sorted(glob("tensorstore_fmt/runtime/c/*.h")),
    # Some of its loops become vector code only at this level.
    extra_compile_args=[] if sys.platform == "win32" else ["-O3"],
    py_limited_api=True,
    # Without a compiler the install goes on, and the numpy twin serves.
    optional=True,
)

setup(ext_modules=[core], options={"bdist_wheel": {"py_limited_api": "cp311"}})
