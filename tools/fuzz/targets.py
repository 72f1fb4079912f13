"""The parsers to fuzz. A run may raise `tsf.Error`; any other exception is a fault.

Each target is made in a scratch directory, and has `seeds`, `mutate(data, chance)` and `run(data)`.
"""

import argparse
import contextlib
import io
import json
import shutil
import sys
import warnings
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
import zstandard

import loops
import tensorstore_fmt as tsf
from tensorstore_fmt import cli
from tensorstore_fmt.convert import convert, write_vocabulary
from tools import second_reader
from tools.conformance import accepted, forge, json_form, rejected
from tools.drills.jobs import PLANS, Options, Receipts, Training

from . import mutation

SMALL = {"inflated_bytes": 1 << 22, "loaded_bytes": 1 << 26, "depth": 30}


def attempt(target, data):
    """Whether the input was accepted."""
    with tsf.limits(**SMALL), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            target.run(data)
        except tsf.Error:
            return False
    return True


def command(*arguments):
    """Run `tsf`. It must not crash, take the file for a wrong call, or pass on an escape code."""
    out = io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True)
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(out):
        try:
            cli.main([str(argument) for argument in arguments])
        except SystemExit as exit:
            status = exit.code or 0
    text = out.buffer.getvalue().decode()
    assert status in (0, 1) and "\x1b[31m[red]" not in text, text
    return status, text


@contextlib.contextmanager
def _integers_of_any_length():
    before = sys.get_int_max_str_digits()
    sys.set_int_max_str_digits(0)
    try:
        yield
    finally:
        sys.set_int_max_str_digits(before)


def _put(path, data):
    path.unlink(missing_ok=True)
    path.write_bytes(data)
    return path


class File:
    """The library must accept just what the second reader does, and find the same in it."""

    mutate = staticmethod(mutation.of_tsf)

    def __init__(self, directory):
        self.path = directory / "input.tsf"
        for name, data in (rejected.BESIDE | accepted.BESIDE).items():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            _put(directory / name, data)
        self.seeds = [case()[0] for case in accepted.CASES]

    def run(self, data):
        _put(self.path, data)
        try:
            tsf.verify(self.path)
        except (tsf.CorruptFile, tsf.UnsupportedVersion) as error:
            # The second reader has no limits, and would inflate a bomb before it met the fault.
            if _inflated(data) < SMALL["inflated_bytes"]:
                with suppress(second_reader.Refused, RecursionError), _integers_of_any_length():
                    second_reader.read(self.path)
                    raise AssertionError("only the second reader accepts it") from error
            raise
        with _integers_of_any_length():
            expected, found = second_reader.read(self.path), json_form.of_file(self.path)
        assert _without_memory(found) == _without_memory(expected)
        self.use()

    def use(self):
        assert command("inspect", self.path, "--tensors", "--stats")[0] == 0
        json.loads(command("inspect", self.path, "--json")[1])
        for options in ({"framework": "numpy"}, {"mmap": True}):
            with suppress(tsf.UnsupportedValue):
                tsf.load(self.path, **options)
        with tsf.open(self.path) as file:
            packed = tsf.dumps(file.lazy(), metadata=file.metadata)
        tsf.loads(packed)


def _inflated(data):
    with suppress(Exception):
        rows = second_reader.msgpack.unpackb(forge.unseal(data)[0])["chunks"]
        return sum(row[0] for row in rows if 0 < row[0] <= 2**24)
    return 0


def _without_memory(form):
    """Tied nodes can ask for layouts and kinds that one piece of memory cannot have at once."""
    if type(form) is dict:
        return {k: _without_memory(v) for k, v in form.items() if k not in ("order", "memory")}
    return list(map(_without_memory, form)) if type(form) is list else form


class Planes(File):
    """The input is one chunk's stored bytes."""

    mutate = staticmethod(mutation.of_bytes)

    def __init__(self, directory):
        self.path = directory / "input.tsf"
        self.seeds = []
        for width in (1, 2, 4, 8):
            plane = bytes(n * n % 7 % (n % 5 + 1) for n in range(1024 // width))
            frames = [zstandard.compress(plane, 19), forge.frame(7, len(plane)), plane]
            self.seeds.append(forge.planes(*(frames[k % 3] for k in range(width))))

    def run(self, data):
        super().run(forge.compressed(data, 1024))

    def use(self):
        pass


class Vocabulary(File):
    """A record that is accepted must also encode and decode."""

    def __init__(self, directory):
        self.path = directory / "input.tsf"
        self.seeds = [forge.vocabulary(), forge.vocabulary(rule="first", unknown_token=None)]
        self.seeds.append(forge.vocabulary(rule="tiktoken", definition=r"\w+|\W"))

    def mutate(self, data, chance):
        return mutation.of_tsf(data, chance, lambda fields: (fields["vocabularies"], 0))

    def use(self):
        assert command("inspect", self.path)[0] == 0
        vocabulary = tsf.load(self.path)
        with suppress(ValueError):  # The text has a byte that no token covers.
            vocabulary.decode(vocabulary.encode(b"aab\xff<end>?"))


class LoopState:
    """Real snapshots, with changes to the loop record or to the groups of tensors beside it."""

    def __init__(self, directory):
        self.path, self.seeds = directory / "input.tsf", []
        self.export = directory / "weights.safetensors"
        for plan in PLANS:
            job = Training(plan, Options(False, False, False), samples=4, width=1)
            job.run(directory / plan, Receipts())
            tree = tsf.load(max((directory / plan).glob("*.tsf")))
            self.seeds.append(tsf.dumps({k: v for k, v in tree.items() if k != "resume"}))

    def mutate(self, data, chance):
        def part(fields):
            root = fields["tree"]
            names = ["loop"] * 8 + ["model", "best", "average", "final", "optimizer", "config"]
            name = chance.choice(names)
            return root, root.index(name) + 1 if name in root else 2

        return mutation.of_tsf(data, chance, part)

    def run(self, data):
        tsf.verify(_put(self.path, data))
        command("inspect", self.path)
        command("inspect", self.path, "--json")
        for which in ("final", "best", "average", "last"):
            with suppress(tsf.Error):
                loops.read_weights(self.path, which)
            with suppress(tsf.Error):
                convert(self.path, self.export, weights=which, overwrite=True)
        loops.read_state(self.path)


class Foreign:
    """Other programs' files: whatever converts must give a valid file."""

    mutate = staticmethod(mutation.of_foreign)

    def __init__(self, directory):
        self.directory = directory
        tensors = {"a": torch.arange(6.0).reshape(2, 3), "b": torch.ones(2, dtype=torch.int16)}
        tsf.save(tensors, directory / "source.tsf")
        job = Training("simple-then-swa", Options(False, False, False), samples=4, width=1)
        job.run(directory / "run", Receipts())
        vocabulary = tsf.ByteSegmentEncoding([(b"a", 0), (b"b", 1), (b"ab", 2)], 3, 63)
        torch.save({"model": tensors, "step": [1, 2.5]}, directory / "seed.pt")
        odd = [np.float32(1), np.arange(3), np.array(["a"]), argparse.Namespace(a=Path("a")), {1}]
        odd += [tensors["a"].t(), tensors["a"].to_sparse(), torch.nn.Parameter(torch.ones(1))]
        torch.save(odd, directory / "seed.pth", pickle_protocol=4)
        torch.save(odd[:6], directory / "seed.old", _use_new_zipfile_serialization=False)
        np.save(directory / "seed.npy", np.asfortranarray(np.ones((2, 3), ">f4")))
        np.savez_compressed(directory / "seed.npz", a=np.arange(5), b=np.ones((2, 2)))
        (directory / "seed.tiktoken").write_text("YQ== 0\nYg== 1\nYWI= 2\n")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            source = directory / "source.tsf"
            convert(source, directory / "seed.safetensors")
            convert(source, directory, to="huggingface", shard_bytes=24)
            convert(source, directory / "seed.list", to="lamp")
            convert(directory / "run", directory / "seed.state", to="lamp", skip_unsupported=True)
            write_vocabulary(vocabulary, directory / "seed.lamp", to="lamp")
            write_vocabulary(vocabulary, directory / "seed.json")
        shutil.copy(directory / "model.safetensors.index.json", directory / "seed.index")
        paths = sorted(path for path in directory.glob("seed.*") if len(path.suffixes) == 1)
        self.seeds = list(map(Path.read_bytes, paths))

    def run(self, data):
        source, target = _put(self.directory / "input", data), self.directory / "output.tsf"
        command("inspect", source)
        with suppress(tsf.Error):
            tsf.load(source)
        convert(source, target, overwrite=True, pattern="gpt2")
        try:
            tsf.verify(target)
        except tsf.Error as error:
            raise AssertionError("the writer made a file that the reader refuses") from error


TARGETS = {
    "file": File,
    "planes": Planes,
    "vocabulary": Vocabulary,
    "loop-state": LoopState,
    "foreign": Foreign,
}
