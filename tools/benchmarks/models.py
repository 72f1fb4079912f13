"""Time `tsf.from_pretrained` against the classes' own, and weigh differences under wrappers.

    python -m tools.benchmarks.models [--rounds 9] [--directory DIRECTORY] [--only speed|sizes]

It downloads MiniLM and SmolLM2, and makes a UNet of 270 MB if diffusers is installed. A time runs
from the call to the model's first output.
"""

import argparse
import gc
import os
import shutil
import statistics
import tempfile
import time
import warnings
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import huggingface_hub
import peft
import torch
import transformers

import tensorstore_fmt as tsf
from tensorstore_fmt.convert import convert

MODELS = {
    "MiniLM": ("sentence-transformers/all-MiniLM-L6-v2", transformers.AutoModel),
    "SmolLM2": ("HuggingFaceTB/SmolLM2-135M-Instruct", transformers.AutoModelForCausalLM),
}
INPUTS = {"UNet2DModel": (torch.ones(1, 3, 16, 16), 1)}
IDS = torch.arange(100, 108)[None]


def fetch(name, folder):
    """A copy, so that both sides read from one disk."""
    patterns = {"allow_patterns": ["*.json", "*.txt", "model.safetensors"]}
    source = huggingface_hub.snapshot_download(name, ignore_patterns=["onnx/*"], **patterns)
    return Path(shutil.copytree(source, folder))


def time_unet(folder, rounds):
    import diffusers

    diffusers.UNet2DModel(block_out_channels=(128, 256, 384, 384)).save_pretrained(folder)
    time_loads("UNet", diffusers.UNet2DModel, folder, rounds)


def evict(path):
    with open(path, "rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def seconds(load, evicted):
    gc.collect()  # A model that is still mapped would keep its pages in the cache.
    if evicted is not None:
        evict(evicted)
    start = time.perf_counter()
    with torch.no_grad():
        (model := load())(*INPUTS.get(type(model).__name__, [IDS]))
    return time.perf_counter() - start


def compare(label, cls, folder, file, rounds, *, cold, goal):
    sides = [
        (
            partial(cls.from_pretrained, folder),
            next(folder.glob("*.safetensors")) if cold else None,
        ),
        (partial(tsf.from_pretrained, cls, file), file if cold else None),
    ]
    pairs = [[seconds(*side) for side in sides] for _ in range(rounds + 1)][1:]
    stock, ours = (statistics.median(times) for times in zip(*pairs, strict=True))
    ratio = statistics.median(b / a for a, b in pairs)
    print(f"{label:44} {stock:7.3f} s {ours:7.3f} s {ratio:6.2f}  (goal {goal})", flush=True)


def time_loads(name, cls, folder, rounds):
    convert(folder, plain := folder.with_suffix(".plain.tsf"))
    convert(folder, small := folder.with_suffix(".small.tsf"), compress=True)
    compare(f"{name}, plain, in the page cache", cls, folder, plain, rounds, cold=False, goal=1.2)
    compare(f"{name}, compressed, from the disk", cls, folder, small, rounds, cold=True, goal=1.0)


def weigh(name, cls, folder):
    def size(tree):
        tsf.save(tree, path := folder.with_suffix(".tuned.tsf"), base=folder)
        return path.stat().st_size

    def report(label, bare, wrapped):
        sizes = f"{bare / 1e6:6.2f} MB {wrapped / 1e6:6.2f} MB"
        print(
            f"{name + ' under ' + label:44} {sizes} {wrapped / bare:6.3f}  (goal 1.1)", flush=True
        )

    torch.manual_seed(0)
    model = cls.from_pretrained(folder)
    for one in model.parameters():  # About what a short fine-tuning does.
        one.data += 2e-5 * torch.randn_like(one)
    report("torch.compile", bare := size(model), size(torch.compile(model)))
    if name == "MiniLM":
        classifier = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
        classifier.bert = model
        report("a classifier", bare, size(classifier))
    else:
        report("PEFT, with its adapter", bare, size(peft.get_peft_model(model, peft.LoraConfig())))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--directory", help="on the disk to measure")
    parser.add_argument("--only", choices=["speed", "sizes"])
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory(dir=options.directory) as root:
        folders = {name: fetch(hub, Path(root, name)) for name, (hub, _) in MODELS.items()}
        if options.only != "sizes":
            print(f"{'To the first output':44} {'stock':>9} {'ours':>9} {'ratio':>6}")
            for name, (_, cls) in MODELS.items():
                time_loads(name, cls, folders[name], options.rounds)
            if find_spec("diffusers"):
                time_unet(Path(root, "UNet"), options.rounds)
        if options.only != "speed":
            print(f"{'Differences from the folder':44} {'bare':>9} {'wrapped':>9} {'ratio':>6}")
            for name, (_, cls) in MODELS.items():
                weigh(name, cls, folders[name])


if __name__ == "__main__":
    main()
