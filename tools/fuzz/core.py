"""Fuzzes the compiled core under AddressSanitizer and UBSan. It needs gcc.

    python -m tools.fuzz.core --minutes 60

Every instruction set that runs here encodes random chunks and decodes damaged ones, and all must
agree. A failure names its seed; give that as --seed to see it again.
"""

import argparse
import os
import shutil
import struct
import subprocess
import tempfile
from pathlib import Path

from tensorstore_fmt.runtime.coding import BLOCK

SOURCE = Path(__file__).parents[2] / "tensorstore_fmt" / "runtime" / "c"
WARNINGS = ("-Wall", "-Wextra", "-Wconversion", "-Werror")
SANITIZERS = ("-O1", "-g1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all")
ARM_COMPILER, ARM_EMULATOR = "aarch64-linux-gnu-gcc", "qemu-aarch64"
CAN_EMULATE_NEON = all(map(shutil.which, (ARM_COMPILER, ARM_EMULATOR)))


def build(directory, compiler="gcc", flags=SANITIZERS):
    program = Path(directory, "core")
    sources = [path for path in sorted(SOURCE.glob("*.c")) if path.name != "module.c"]
    command = [compiler, *flags, *WARNINGS, f"-I{SOURCE}", Path(__file__).with_suffix(".c")]
    subprocess.run([*command, *sources, "-o", program], check=True)
    return program


def fuzz(program, rounds, seed, emulator=()):
    """How many chunks were decoded and how many refused, and by which instruction sets."""
    command = [*emulator, program, "fuzz", str(rounds), str(seed)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise AssertionError(f"Seed {seed} fails.\n{done.stdout}{done.stderr}")
    accepted, refused, *names = done.stdout.split()
    return int(accepted), int(refused), names


class EmulatedNeon:
    """A `Core` that asks an ARM build of the kernels, which runs under QEMU."""

    def __init__(self, directory):
        self.program = build(directory, ARM_COMPILER, ("-O3", "-static"))
        command = [ARM_EMULATOR, self.program, "serve"]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def digest(self, data):
        return int.from_bytes(self._ask("h", data, 0, 0)[0], "little")

    def copy(self, target, source, streaming):
        digest, target[:] = self._ask("h", source, 1, streaming)
        return int.from_bytes(digest, "little")

    def encode(self, data, width, exponent, scratch):
        stored, samples = self._ask("e", data, width, exponent)
        blocks = -(-(len(data) // width // 64 * 64) // BLOCK)
        return (stored, samples[: blocks * width * 512]) if stored else None

    def decode(self, stored, out, streaming, scratch):
        out[:], problem = self._ask("d", stored, len(out), streaming)
        if problem:
            raise ValueError(problem.decode())

    def fuzz(self, rounds):
        """NEON against plain C, in all that the core does."""
        return fuzz(self.program, rounds, 0, [ARM_EMULATOR])

    def _ask(self, action, data, first, second):
        self.process.stdin.write(struct.pack("<4Q", ord(action), len(data), first, second) + data)
        self.process.stdin.flush()
        read = self.process.stdout.read
        return [read(*struct.unpack("<Q", read(8))) for _ in range(2)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=1, help="of processor time")
    parser.add_argument("--seed", type=int, default=0, help="the first of the seeds")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        program, results = build(directory), []
        end = sum(os.times()[2:4]) + 60 * arguments.minutes
        while sum(os.times()[2:4]) < end or not results:
            results.append(fuzz(program, 5000, arguments.seed + len(results)))
    accepted, refused, names = zip(*results, strict=True)
    print(f"{', '.join(names[0])}: {sum(accepted):,} chunks decoded, {sum(refused):,} refused.")


if __name__ == "__main__":
    main()
