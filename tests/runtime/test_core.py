"""Every instruction set against xxhash, the numpy twin and the second reader."""

import os
import shutil
import subprocess
import sys
import sysconfig
from contextlib import nullcontext
from unittest import mock

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from xxhash import xxh3_64_intdigest, xxh3_128_intdigest

from tensorstore_fmt.format import differences
from tensorstore_fmt.runtime import coding, core, memory
from tools import second_reader
from tools.fuzz import core as native

TWIN, SCRATCH = core.named("numpy"), memory.Scratch()
needs_gcc = pytest.mark.skipif(not shutil.which("gcc"), reason="There is no compiler.")


@pytest.fixture(scope="module", params=["avx512", "avx2", "neon", "plain"])
def tested(request, tmp_path_factory):
    if request.param in core.names():
        yield core.named(request.param)
    elif request.param == "neon" and native.CAN_EMULATE_NEON:
        emulated = native.EmulatedNeon(tmp_path_factory.mktemp("neon"))
        with emulated.process:
            yield emulated
    else:
        pytest.skip(f"{request.param} does not run here.")


def numbers(seed, length, width):
    """Planes of noise with some constant bits, under a top plane with a random skew."""
    random = np.random.default_rng(seed)
    data = random.integers(256, size=length, dtype=np.uint8)
    top = data[width - 1 :: width]
    top[:] = random.permutation(256)[random.geometric(random.uniform(0.05, 1), len(top)) % 256]
    for byte in range(width - 1):
        data[byte::width] |= random.choice([0, 255, random.integers(256)]).astype(np.uint8)
    return data.data


def decoded(by, stored, length, streaming=False, offset=0):
    out = memory.allocate(length + offset)[offset:]
    try:
        by.decode(memoryview(stored), out, streaming, SCRATCH)
    except ValueError as error:
        return str(error)
    return bytes(out)


def applied(by, stored, base):
    out = memory.allocate(len(base))
    try:
        by.apply(memoryview(stored), base, out, True, SCRATCH)
    except ValueError:
        return None
    return bytes(out)


seeds, widths = st.integers(0, 2**32), st.sampled_from([1, 2, 4])
offsets, exponents = st.sampled_from([0, 0, 1, 32]), st.sampled_from([0xFF, 0x7C, 0x78])


@given(seeds, st.integers(256, 5000), offsets, st.booleans())
@example(0, 1024, 0, True)
@example(0, 1025, 0, True)
@example(0, 1 << 19, 0, True)
def test_a_digest_is_xxh3_and_its_low_half_is_the_checksum(tested, seed, length, at, streaming):
    data = memoryview(np.random.default_rng(seed).bytes(length))
    assert tested.digest(data) == xxh3_128_intdigest(data)
    assert core.checksum_of(tested.digest(data)) == xxh3_64_intdigest(data)
    data, buffer = data[: length // 64 * 64], memory.allocate(length + 128)
    assert tested.copy(buffer[at : at + len(data)], data, streaming) == xxh3_128_intdigest(data)
    assert buffer == (bytes(at) + data).ljust(len(buffer), b"\0")


@given(seeds, st.integers(1, 100) | st.integers(1000, 3000), widths, exponents, offsets)
@example(1, 2 * coding.BLOCK // 64, 2, 0xFF, 0)
@example(2, 4 * coding.BLOCK // 64 + 7, 4, 0xFF, 0)
def test_the_codec_gives_the_twins_bytes(tested, seed, groups, width, exponent, offset):
    data = numbers(seed, 64 * groups, width)
    found, expected = (by.encode(data, width, exponent, SCRATCH) for by in (tested, TWIN))
    assert list(map(bytes, found or ())) == list(map(bytes, expected or ()))
    if expected:
        stored = bytes(expected[0])
        assert decoded(tested, stored, len(data), seed % 2, offset) == data.tobytes()
        assert decoded(TWIN, stored, len(data)) == data.tobytes()


@settings(max_examples=150)
@given(seeds, widths, exponents, st.integers(0, 2**20), st.binary(max_size=3), st.integers(0, 3))
def test_damaged_bytes_mean_the_same_to_every_reader(tested, seed, width, exponent, at, new, cut):
    length = 2048 + 64 * (seed % 5)
    encoded = TWIN.encode(numbers(seed, length, width), width, exponent, SCRATCH)
    stored = bytearray(encoded[0] if encoded else b"\2")
    at %= len(stored)
    stored[at : at + cut] = new
    found = decoded(tested, stored, length)
    assert found == decoded(TWIN, stored, length)
    if isinstance(found, bytes):
        assert second_reader.decode_exponents(bytes(stored), length) == found
    else:
        with pytest.raises(second_reader.Refused):
            second_reader.decode_exponents(bytes(stored), length)


def test_differences_give_the_twins_bytes(tested):
    if isinstance(tested, native.EmulatedNeon):
        assert tested.fuzz(rounds=200)[2] == ["neon", "plain"]
        return

    @given(seeds, st.integers(1, 90), widths, st.integers(0, 2**20), st.binary(max_size=2))
    def check(seed, groups, width, at, new):
        data, random = numbers(seed, 64 * groups, width), np.random.default_rng(seed)
        noise = random.geometric(0.3, len(data)) * (random.random(len(data)) < random.random() ** 3)
        base, written = (noise + data).astype(np.uint8).data, []
        for by in (tested, TWIN):
            with mock.patch.object(core, "in_use", return_value=by):
                written.append(bytearray(differences.encode(data, base, width, SCRATCH)))
            assert applied(by, written[0], base) == data.tobytes()
        stored, expected = written
        assert stored == expected
        stored[at % len(stored) : at % len(stored) + 1] = new
        found = applied(tested, stored, base)
        assert found == applied(TWIN, stored, base)
        with nullcontext() if found else pytest.raises(second_reader.Refused):
            assert second_reader.decode_differences(bytes(stored), base) == found

    check()


@needs_gcc
def test_the_decoder_survives_fuzzing_under_sanitizers(tmp_path):
    accepted, refused, names = native.fuzz(native.build(tmp_path), rounds=600, seed=0)
    assert min(accepted, refused) > 1000
    assert (*names, "numpy") == core.names()


@needs_gcc
def test_the_module_compiles_without_warnings():
    headers = sysconfig.get_path("include")
    options = ["-fsyntax-only", *native.WARNINGS, "-isystem", headers]
    assert subprocess.call(["gcc", *options, native.SOURCE / "module.c"]) == 0


@needs_gcc
def test_the_module_refuses_buffers_that_are_too_short():
    from tensorstore_fmt.runtime import _compiled

    data, large = bytes(1024), bytearray(1 << 20)
    for function, *arguments in [
        (_compiled.hash, 9, data),
        (_compiled.hash, 0, data[:255]),
        (_compiled.hash, 0, data, bytearray(960)),
        (_compiled.hash, 0, data[:1000], bytearray(1000)),
        (_compiled.encode, 0, data, 3, 255, large, large, large),
        (_compiled.encode, 0, data, 2, 255, bytearray(1024), large, large),
        (_compiled.encode, 0, data, 2, 255, large, bytearray(1022), large),
        (_compiled.encode, 0, data, 2, 255, large, large, bytearray(1024)),
        (_compiled.decode, 0, data, large, False, bytearray(1024)),
        (_compiled.subtract, 0, data, data[:960], 2, bytearray(1024)),
        (_compiled.subtract, 0, data, data, 2, bytearray(960)),
        (_compiled.apply, 0, b"\1\0", data[:960], bytearray(1024), False, large, large),
        (_compiled.apply, 0, b"\1\0", data, bytearray(1024), False, bytearray(7167), large),
        (_compiled.squeeze, 0, data, bytearray(127), bytearray(1024)),
    ]:
        with pytest.raises(ValueError, match=r"no such|short|not|no room"):
            function(*arguments)


WITHOUT_THE_CORE = """
import sys, warnings
sys.modules["tensorstore_fmt.runtime._compiled"] = None
warnings.simplefilter("always")
import numpy as np, tensorstore_fmt as tsf
print("imported", file=sys.stderr)
weights = tsf.load(sys.argv[1], framework="numpy")
sys.stdout.buffer.write(tsf.dumps(weights, compress=True))
"""


def test_without_the_compiled_core_files_are_the_same_and_one_warning_says_so(path):
    import tensorstore_fmt as tsf

    tsf.save(np.random.default_rng(0).normal(size=1 << 20).astype("f4"), path, compress=True)
    done = subprocess.run([sys.executable, "-c", WITHOUT_THE_CORE, path], capture_output=True)
    assert done.stdout == path.read_bytes()
    assert done.stderr.startswith(b"imported")
    assert done.stderr.count(b"runs without its compiled core") == 1


@pytest.mark.parametrize(
    ("chosen", "said"),
    [("", f"({core.names()[0]} core)"), ("numpy", "(numpy core)"), ("sse", "TSF_CORE is 'sse'")],
)
def test_the_version_names_the_core(chosen, said):
    command = [sys.executable, "-m", "tensorstore_fmt.cli", "--version"]
    done = subprocess.run(command, capture_output=True, env=os.environ | {"TSF_CORE": chosen})
    assert said.encode() in done.stdout + done.stderr
