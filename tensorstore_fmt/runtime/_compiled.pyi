"""c/core.h says what each does. `kernels` is the position of an instruction set in `names()`."""

SPARE: int
ROOM: int
SCRATCH_BYTES: int

def names() -> tuple[str, ...]: ...
def hash(
    kernels: int, data: memoryview, copy: memoryview = ..., streaming: bool = ..., /
) -> tuple[int, int]: ...
def encode(
    kernels: int,
    data: memoryview,
    width: int,
    exponent: int,
    out: memoryview,
    samples: memoryview,
    scratch: memoryview,
    /,
) -> int: ...
def decode(
    kernels: int, stored: memoryview, out: memoryview, streaming: bool, scratch: memoryview, /
) -> None: ...
def subtract(
    kernels: int, data: memoryview, base: memoryview, width: int, planes: memoryview, /
) -> None: ...
def squeeze(kernels: int, plane: memoryview, mask: memoryview, packed: memoryview, /) -> int: ...
def apply(
    kernels: int,
    stored: memoryview,
    base: memoryview,
    out: memoryview,
    streaming: bool,
    room: memoryview,
    scratch: memoryview,
    /,
) -> None: ...
