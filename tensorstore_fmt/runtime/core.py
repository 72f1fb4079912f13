"""The work on one chunk, by the compiled core or by its numpy twin, which gives the same bytes.

A digest here is XXH3-128 as an integer. `streaming` says that the output will not be read again
soon, so that it can be written past the processor's cache.
"""

import os
import threading
from typing import Protocol

from xxhash import xxh3_64, xxh3_64_intdigest, xxh3_128_intdigest

from ..errors import Error, warn
from . import memory
from .coding import BLOCK, SPARE
from .memory import Scratch

try:
    import tensorstore_fmt.runtime._compiled as _compiled
except ImportError as error:
    _missing: str | None = str(error)
else:
    _missing = None

SHORTEST = 256
"""From this length on, the low half of a digest is the checksum, XXH3-64, of the same bytes."""
TWIN = "numpy"


class Core(Protocol):
    def digest(self, data: memoryview) -> int:
        """Of at least `SHORTEST` bytes."""

    def copy(self, target: memoryview, source: memoryview, streaming: bool) -> int:
        """Gives the digest of what it wrote: a multiple of 64 bytes, and at least `SHORTEST`."""

    def encode(
        self, data: memoryview, width: int, exponent: int, scratch: Scratch
    ) -> tuple[memoryview, memoryview] | None:
        """The codec "exponents", or None if it saves nothing.

        `exponent` masks that field in an element's top byte. Beside the stored bytes comes a
        histogram of a sample of each plane of each block, as 256 counts of 16 bits.
        """

    def decode(
        self, stored: memoryview, out: memoryview, streaming: bool, scratch: Scratch
    ) -> None:
        """Raises ValueError for bytes that break a rule."""

    def subtract(self, data: memoryview, base: memoryview, width: int, planes: memoryview) -> None:
        """Fill `planes` with those of the elements' folded differences, one after another."""

    def squeeze(self, plane: memoryview, mask: memoryview, packed: memoryview) -> int:
        """Mark the bytes that are not 0 in `mask`, copy them to `packed`, and count them."""

    def apply(
        self,
        stored: memoryview,
        base: memoryview,
        out: memoryview,
        streaming: bool,
        scratch: Scratch,
    ) -> None:
        """Decode the codec "differences". Raises ValueError for bytes that break a rule."""


class _Compiled:
    def __init__(self, name: str) -> None:
        self._kernels = _compiled.names().index(name)

    def digest(self, data: memoryview) -> int:
        high, low = _compiled.hash(self._kernels, data)
        return high << 64 | low

    def copy(self, target: memoryview, source: memoryview, streaming: bool) -> int:
        high, low = _compiled.hash(self._kernels, source, target, streaming)
        return high << 64 | low

    def encode(
        self, data: memoryview, width: int, exponent: int, scratch: Scratch
    ) -> tuple[memoryview, memoryview] | None:
        out = scratch.get("encoded", len(data) + SPARE)
        blocks = -(-(len(data) // width // 64 * 64) // BLOCK)
        samples = scratch.get("samples", blocks * width * 512)
        work = scratch.get("core", _compiled.SCRATCH_BYTES)
        size = _compiled.encode(self._kernels, data, width, exponent, out, samples, work)
        return (out[:size], samples) if size else None

    def decode(
        self, stored: memoryview, out: memoryview, streaming: bool, scratch: Scratch
    ) -> None:
        work = scratch.get("core", _compiled.SCRATCH_BYTES)
        _compiled.decode(self._kernels, stored, out, streaming, work)

    def subtract(self, data: memoryview, base: memoryview, width: int, planes: memoryview) -> None:
        _compiled.subtract(self._kernels, data, base, width, planes)

    def squeeze(self, plane: memoryview, mask: memoryview, packed: memoryview) -> int:
        return _compiled.squeeze(self._kernels, plane, mask, packed)

    def apply(
        self,
        stored: memoryview,
        base: memoryview,
        out: memoryview,
        streaming: bool,
        scratch: Scratch,
    ) -> None:
        room = scratch.get("planes of differences", _compiled.ROOM * len(out))
        work = scratch.get("core", _compiled.SCRATCH_BYTES)
        _compiled.apply(self._kernels, stored, base, out, streaming, room, work)


def names() -> tuple[str, ...]:
    """The cores that can run here, from the fastest to the slowest."""
    return (TWIN,) if _missing else (*_compiled.names(), TWIN)


def named(name: str) -> Core:
    if name != TWIN:
        return _Compiled(name)
    from .twin import Twin

    return Twin()


def name_in_use() -> str:
    name = os.environ.get("TSF_CORE") or names()[0]
    if name not in names():
        raise Error(f"TSF_CORE is {name!r}, and the cores that run here are {', '.join(names())}.")
    return name


_in_use: list[Core] = []
_first_use = threading.Lock()


def in_use() -> Core:
    if not _in_use:
        core = named(name_in_use())
        # Never released, so that one thread alone warns and none waits.
        if _missing and not os.environ.get("TSF_CORE") and _first_use.acquire(blocking=False):
            warn(
                f"tensorstore-fmt runs without its compiled core ({_missing}). Files are the same, "
                "but compressed ones are many times slower to save and load. Install a C compiler "
                "and Python's headers, and then reinstall with pip's --no-cache-dir. To stay as "
                f"you are without this warning, set TSF_CORE={TWIN}."
            )
        _in_use.append(core)
    return _in_use[0]


def checksum(data: memoryview, *more: memoryview) -> int:
    """XXH3-64 of these bytes, one part after another."""
    if more:
        running = xxh3_64(data)
        for part in more:
            running.update(part)
        return running.intdigest()
    return xxh3_64_intdigest(data) if len(data) < SHORTEST else checksum_of(in_use().digest(data))


def checksum_of(digest: int) -> int:
    """Of at least `SHORTEST` bytes that have this digest."""
    return digest & (1 << 64) - 1


def digest(data: memoryview) -> int:
    return xxh3_128_intdigest(data) if len(data) < SHORTEST else in_use().digest(data)


def copy(target: memoryview, source: memoryview, streaming: bool = False) -> int:
    """Copy and check in one pass. Gives the digest of the very bytes that were written."""
    if len(source) >= SHORTEST and not len(source) % 64:
        return in_use().copy(target, source, streaming)
    memory.copy(target, source)
    return digest(target)
