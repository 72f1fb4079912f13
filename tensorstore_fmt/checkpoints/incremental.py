"""Storing each tensor's content once, in data files that checkpoints refer to.

A data file is an ordinary `.tsf` file whose tree maps content hashes to tensors. It is apart from
the checkpoint that first needed it, so that the checkpoint can be pruned while its data stays.
"""

import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

from xxhash import xxh3_128_digest

from .. import frameworks
from ..errors import CorruptFile, Error
from ..format.descriptors import CHUNK_BYTES
from ..format.encoding import encode_tree
from ..format.tensors import PLAIN, Reference, Source, bytes_of, in_batches
from ..format.tree import Dense
from ..pipeline.stored import FileSet, StoredTensor
from ..pipeline.writer import write_file
from ..runtime.memory import Scratch
from ..runtime.threads import OrderedPool, cores
from .directory import Directory

WORTH_A_REFERENCE = 128
"""Smaller tensors go into the checkpoint's own file: a reference would be as large as they are."""
_REWRITE_SHARE = 0.005


class DataFiles:
    """Writes one process's data files, and remembers what content those of the last save hold."""

    def __init__(self, directory: Directory, compress: bool, incremental: bool) -> None:
        self.incremental = incremental
        self._directory = directory
        self._compress = compress
        self._known: dict[bytes, Reference] = {}
        self._unverified: set[bytes] = set()
        self._has_directory = False

    def learn(self, locations: Iterable[str]) -> None:
        """Take note of what an earlier process stored. It is verified when it is first reused."""
        for location in sorted(locations):
            try:
                files = self._open(location)
            except (Error, FileNotFoundError):
                continue  # Whatever it held is written afresh.
            with closing(files):
                for content, tensor in files.tree.items() if type(files.tree) is dict else ():
                    place = tensor.place if type(tensor) is StoredTensor else None
                    if place is not None and not place.location:
                        where = location, files.root.digest, place.start
                        self._known[content] = Reference(tensor.dims, tensor.data_type, *where)
                        self._unverified.add(content)

    def deduplicate(
        self, sources: Sequence[Source | Reference], location: str
    ) -> list[Source | Reference]:
        """The sources as references to their content. What is new is written to `location`."""
        large = {
            position: source
            for position, source in enumerate(sources)
            if not isinstance(source, Reference) and source.nbytes >= WORTH_A_REFERENCE
        }
        hashes = content_hashes(large)
        self._keep_reusable(set(hashes.values()), sum(s.nbytes for s in large.values()))
        new = {hashes[n]: source for n, source in large.items() if hashes[n] not in self._known}
        if new:
            self._known |= zip(new, self.write(new, location), strict=True)
        stored = list(sources)
        for n, source in large.items():
            stored[n] = replace(
                self._known[hashes[n]], dims=source.dims, data_type=source.data_type
            )
        return stored

    def write(self, sources: Mapping[Any, Source], location: str) -> list[Reference]:
        """Commit a data file whose tree maps these keys to these tensors."""
        store, path = self._directory.store, self._directory.path(location)
        if not self._has_directory:
            store.make_directory(self._directory.path(location.rpartition("/")[0]))
            self._has_directory = True
        tree = {key: Dense(source, None, PLAIN) for key, source in sources.items()}
        encoded = encode_tree(tree, None, frameworks.adapt)
        written = write_file(encoded, store, path, compress=self._compress, exclusive=True)
        return [
            Reference(source.dims, source.data_type, location, written.digest, start)
            for source, start in zip(sources.values(), written.starts, strict=True)
        ]

    def _keep_reusable(self, wanted: set[bytes], total: int) -> None:
        """Forget all that this save will not refer to."""
        present = self._directory.data_files()
        by_file: defaultdict[str, dict[bytes, Reference]] = defaultdict(dict)
        for content in wanted & self._known.keys():
            by_file[self._known[content].location][content] = self._known[content]
        sizes = {name: sum(r.nbytes for r in found.values()) for name, found in by_file.items()}
        # A file is freed whole or not at all, so a few bytes are written again to let it go.
        allowance = _REWRITE_SHARE * total
        self._known = {}
        for location in sorted(by_file, key=lambda name: (sizes[name], name)):
            if location in present and (allowance := allowance - sizes[location]) < 0:
                self._known |= self._intact(location, by_file[location])
        self._unverified.clear()

    def _intact(self, location: str, found: dict[bytes, Reference]) -> dict[bytes, Reference]:
        doubtful = [found[content] for content in found.keys() & self._unverified]
        try:
            if doubtful:
                with closing(self._open(location)) as files:
                    files.root.read([(r.start, r.nbytes, None, 0) for r in doubtful])
        except CorruptFile as error:
            warnings.warn(f"{error}. Its tensors are written afresh.", stacklevel=2)
            return {}
        return found

    def _open(self, location: str) -> FileSet:
        return FileSet.open(self._directory.store, self._directory.path(location))


def content_hashes(sources: dict[int, Source]) -> dict[int, bytes]:
    """128 bits for each: the hash of the hashes of its chunks, so that threads can share one."""
    batches = in_batches(sources.items(), CHUNK_BYTES)
    digests: dict[tuple[int, int], bytes] = {}

    def hash_batch(number: int, scratch: Scratch) -> None:
        for position, source, start, count in batches[number]:
            digests[position, start] = xxh3_128_digest(bytes_of(source, start, count, scratch))

    OrderedPool(len(batches), min(cores(), 8)).run(hash_batch)
    return {
        n: xxh3_128_digest(b"".join(digests[n, at] for at in range(0, source.nbytes, CHUNK_BYTES)))
        for n, source in sources.items()
    }
