"""Each command that reads a checkpoint, beside a script that does its job with safetensors.

    python -m tools.benchmarks.commands [--only PATTERN] [--rounds N] [--directory DIRECTORY]

Both sides are processes of their own, so their imports count, and the files are in the page cache.
The figures are speeds over the script's. The states are those of `calls`.
"""

import re
import subprocess
import sys

import safetensors.torch as peer

import tensorstore_fmt as tsf

from .calls import compare
from .checkpoints.timing import Samples, interleaved, remove, warm

# numpy is the quickest library to import that the scripts could use.
_START = """
import os
from safetensors import safe_open
from safetensors.numpy import load_file, save_file
def save(tensors):
    save_file(tensors, "new.safetensors")
    os.fsync(os.open("new.safetensors", os.O_RDONLY))
a, b = "a.safetensors", "b.safetensors"
"""
_EACH = "for k, t in load_file(a).items()"
SCRIPTS = {
    "inspect a.tsf": "f = safe_open(a, 'np'); [f.get_slice(k).get_shape() for k in f.keys()]",
    "inspect a.tsf --stats": f"[(t.min(), t.max(), t.mean(), t.std()) {_EACH}]",
    "verify a.tsf": f"import xxhash; [xxhash.xxh3_64_digest(t) {_EACH}]",
    "diff a.tsf b.tsf": f"o = load_file(b); [abs(t - o[k]).max() {_EACH}]",
    "average a.tsf b.tsf -o new.tsf": f"o = load_file(b); save({{k: (t + o[k]) / 2 {_EACH}}})",
    "convert a.safetensors new.tsf": "save(load_file(a))",
    "convert a.tsf new.safetensors": "save(load_file(a))",
    "pack a.tsf new.tsf --compress": "save(load_file(a))",
}


def measure(state, folder, options):
    for name, tensors in {"a": state, "b": {k: one * 1.01 for k, one in state.items()}}.items():
        tsf.save(tensors, folder / f"{name}.tsf")
        peer.save_file(tensors, folder / f"{name}.safetensors")
    samples = Samples()

    def run(arguments):
        done = subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True)
        # diff has the status 1 for files that differ.
        assert done.returncode == ("diff" in arguments), done.stderr

    for command, script in SCRIPTS.items():
        if re.search(options.only, command):
            warm(folder)
            calls = {
                "ours": ["-m", "tensorstore_fmt.cli", *command.split()],
                "theirs": ["-c", _START + script],
            }
            for tool in interleaved(calls, options.rounds):
                samples.time(command, tool, run, calls[tool])
                for path in folder.glob("new.*"):
                    remove(path)
            ratio = samples.paired_ratio(command, "theirs", "ours")
            yield f"`tsf {command}`", f"{ratio:.2f} ({samples.medians()[command]['ours']:.0f} ms)"


if __name__ == "__main__":
    compare(measure, __doc__, rounds=5)
