"""Which tensor of a base each tensor is compared with. A poor choice costs space, and no more."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

from ..format.descriptors import ALIGNMENT, ScalarType
from ..format.encoding import EncodedTree, numbered_paths
from ..format.tensors import Reference, Unchanged

_SAMPLE_BYTES = 256
_MOST_CANDIDATES = 512


class Candidate(NamedTuple):
    """A tensor of the base."""

    address: int
    dims: tuple[int, ...]
    data_type: ScalarType


def counterparts(
    encoded: EncodedTree,
    base: Mapping[tuple[str, ...], Candidate],
    read: Callable[[int, int], bytes],
) -> dict[int, int]:
    """By the id of a source, its counterpart's address. `read` takes an address and a count.

    That is the tensor with its path, or else the only one whose name has the same long ending, as
    under a wrapper or a head. Otherwise it is the one whose values are nearest in a sample.
    """
    by_ending: defaultdict[Any, list[Candidate]] = defaultdict(list)
    indexed = False
    sample_at = cache(read)
    addresses, paths = {}, list(numbered_paths(encoded.tree))
    for path, position in paths:
        source, same = encoded.sources[position], base.get(path)
        if same is not None and same[1:] == (source.dims, source.data_type):
            addresses[id(source)] = same.address
    taken = set(addresses.values())
    for path, position in paths:
        if id(source := encoded.sources[position]) in addresses or isinstance(source, Reference):
            continue
        if not indexed:
            for other, candidate in base.items():
                for ending in _endings(other):
                    by_ending[ending, *candidate[1:]].append(candidate)
            indexed = True
        form = source.dims, source.data_type
        found = [(e, one) for e in _endings(path) if (one := by_ending.get((e, *form)))]
        if found and len(found[0][1]) == 1 and _is_whole(found[0][0], path, found[0][1][0], base):
            addresses[id(source)] = found[0][1][0].address
        elif source.nbytes >= _SAMPLE_BYTES and not isinstance(source, Unchanged):
            near = dict.fromkeys(c for _, one in found for c in one[:_MOST_CANDIDATES])
            free = [c.address for c in near if c.address not in taken][:_MOST_CANDIDATES]
            if (address := _nearest(source, free, sample_at)) is not None:
                addresses[id(source)] = address
    return addresses


def _endings(path: tuple[str, ...]) -> list[str]:
    """From the whole dotted name down to none of it."""
    parts = ".".join(path).split(".")
    return [".".join(parts[start:]) for start in range(len(parts) + 1)]


def _is_whole(
    ending: str, path: tuple[str, ...], candidate: Candidate, base: Mapping[Any, Candidate]
) -> bool:
    """Whether a shared ending is more than a word that many names end in."""
    return "." in ending or (ending,) == path[-1:] or base.get((ending,)) == candidate


def _nearest(
    source: Any, addresses: Sequence[int], read: Callable[[int, int], bytes]
) -> int | None:
    if not addresses:
        return None
    import numpy as np

    # The middle, since an embedding's first rows may be padding.
    start = (source.nbytes - _SAMPLE_BYTES) // 2 // ALIGNMENT * ALIGNMENT
    source.read(start, own := memoryview(bytearray(_SAMPLE_BYTES)))
    width = min(source.data_type.itemsize, 8)
    samples = b"".join(read(address + start, _SAMPLE_BYTES) for address in addresses)
    theirs = np.frombuffer(samples, f"i{width}").reshape(len(addresses), -1)
    differences = theirs - np.frombuffer(own, f"i{width}")
    bits = np.log2(1 + np.abs(differences.astype("f8"))).mean(1)
    # Unrelated floats share little more than their exponents.
    is_related = bits.min() < 8 * width - (12 if width == 8 else 7)
    return addresses[int(bits.argmin())] if is_related else None
