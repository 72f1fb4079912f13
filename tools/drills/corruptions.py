"""Random damage to files of every kind: none loads as wrong values.

    python -m tools.drills.corruptions --rounds 10000

`verify` must report each one. A read must raise a `tsf.Error`, or else give the right values, as
it may when the damage lies in bytes that it does not need.
"""

import random
from collections import Counter

import torch

import tensorstore_fmt as tsf

from . import command
from .jobs import digest, expect, state_at


def _replaced(data, at, new):
    return (data[:at] + new + data[at + len(new) :])[: len(data)]


def _swapped(data, at, chance):
    other = chance.randrange(len(data)) // 64 * 64
    return _replaced(_replaced(data, at, data[other : other + 64]), other, data[at : at + 64])


# Each takes the file, a place in it, the same file at another step, and a generator.
DAMAGE = {
    "a flipped bit": lambda d, at, _, r: _replaced(d, at, bytes([d[at] ^ 1 << r.randrange(8)])),
    "random bytes": lambda d, at, _, r: _replaced(d, at, r.randbytes(r.choice([1, 2, 8, 4096]))),
    "a sector of zeros": lambda d, at, _, r: _replaced(d, at // 512 * 512, bytes(512)),
    "a sector of an older file": lambda d, at, old, r: _replaced(d, at, old[at : at + 512]),
    "swapped blocks": lambda d, at, _, r: _swapped(d, at // 64 * 64, r),
    "a cut": lambda d, at, _, r: d[:at],
    "lost bytes": lambda d, at, _, r: d[:at] + d[at + r.choice([1, 64, 4096]) :],
    "added bytes": lambda d, at, _, r: d[: at + 1] + bytes(r.choice([1, 64])) + d[at + 1 :],
}


def _filled(file, size):
    target = state_at(99, size)
    file.load_into(target)
    return target


# Each takes an open file and the tensors' size, and gives the tree or a part of it.
READS = {
    "load": lambda file, size: file.load(),
    "load_into": _filled,
    "mmap": lambda file, size: file.load(mmap=not file.features),
    "slice": lambda file, size: file.slice("best")[size // 3 :],
}


def _checkpoints(root):
    """The newest checkpoint of each kind, its tensors' size, and the files that it needs."""
    for size in (100, 300_000):  # One chunk, and several.
        for compress in (False, True):
            for incremental in (False, True):
                directory = root / f"{size}-{compress}-{incremental}"
                with tsf.Checkpoints(directory, 0, None, compress, incremental) as checkpoints:
                    for step in (1, 2):
                        checkpoints.save(step, state_at(step, size))
                    older, path = checkpoints.path(1), checkpoints.path(2)
                files = [path, *sorted(directory.glob("data/*.tsf"))]
                yield path, size, files, older.read_bytes()


def drill(root, rounds, seed, verify=True):
    chance, counts, subjects = random.Random(seed), Counter(), list(_checkpoints(root))
    right = {}
    for size in {size for _, size, _, _ in subjects}:
        state = state_at(2, size)
        right[size] = digest(state), digest(state["best"][size // 3 :])
    while counts["corruptions"] < rounds:
        path, size, files, older = chance.choice(subjects)
        victim, kind, read = (chance.choice([*among]) for among in (files, DAMAGE, READS))
        data = victim.read_bytes()
        # The ends are a tiny part of a large file, and hold all of its structure.
        places = chance.choice([range(len(data))] * 4 + [range(64), range(len(data))[-400:]])
        damaged = DAMAGE[kind](data, at := chance.choice(places), older, chance)
        if damaged in (data, older):
            continue
        _overwrite(victim, damaged)
        event = f"{victim} with {kind} at byte {at}"
        expect(_unless_refused(path, tsf.File.verify) is REFUSED, f"verify passed {event}")
        found = _unless_refused(path, READS[read], size, verify=verify)
        if found is not REFUSED:
            wanted = right[size][isinstance(found, torch.Tensor)]
            expect(digest(found) == wanted, f"{read} gave wrong values for {event}")
        outcome = "refused" if found is REFUSED else "right, as they did not need the damaged part"
        counts.update(["corruptions", f"corruptions by {kind}", f"reads {outcome}"])
        _overwrite(victim, data)
    expect(counts["corruptions"], "nothing was corrupted")
    return counts


REFUSED = object()


def _unless_refused(path, read, *args, verify=True):
    try:
        with tsf.open(path, verify=verify) as file:
            return read(file, *args)
    except tsf.CorruptFile:
        return REFUSED


def _overwrite(path, data):
    path.unlink()  # ext4 would flush a file that is truncated and written again.
    path.write_bytes(data)


if __name__ == "__main__":
    command.main(drill, __doc__.partition("\n")[0], rounds=10_000, seed=0)
