"""How long a shuffled Hugging Face stream takes to resume, early in an epoch and far into it.

    python -m tools.benchmarks.streams [--buffer N] [--far N]

A resume is timed from making the loader to its first batch, which must be the unbroken one's.
"""

import argparse
import statistics
import tempfile
import time
from itertools import islice
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as parquet
from datasets.distributed import split_dataset_by_node
from torch.utils.data import DataLoader

import loops
import tensorstore_fmt as tsf

NEAR, BATCH, SHARD, COLUMNS = 10_000, 100, 20_000, 16


def streams(folder, buffer):
    table = datasets.Dataset(parquet.read_table(folder, columns=["number"]))

    def files():
        paths = sorted(map(str, folder.glob("*.parquet")))
        return datasets.load_dataset("parquet", data_files=paths, split="train", streaming=True)

    def shuffled(stream, seed=0):
        return stream.shuffle(seed=seed, buffer_size=buffer)

    def doubled(rows):
        return {"number": [2 * number for number in rows["number"]]}

    return {
        "shuffled, in memory": lambda: shuffled(table.to_iterable_dataset(num_shards=64)),
        "shuffled": lambda: shuffled(files()),
        "mapped, then shuffled": lambda: shuffled(files().map(doubled, batched=True)),
        "shuffled, then mapped": lambda: shuffled(files()).map(doubled, batched=True),
        "interleaved": lambda: datasets.interleave_datasets(
            [shuffled(files(), 1), shuffled(files(), 2)], [0.7, 0.3], seed=3
        ),
        "split by node": lambda: split_dataset_by_node(shuffled(files()), 1, 2),
    }


def loader(stream, **options):
    plain = DataLoader(stream(), BATCH, collate_fn=lambda rows: [row["number"] for row in rows])
    return loops.ResumableLoader(plain, **options)


def resume(stream, state, expected, **options):
    start = time.perf_counter()
    with loader(stream, **options) as resumed:
        resumed.load_state_dict(tsf.loads(state))
        found = next(iter(resumed))
        seconds = time.perf_counter() - start
    if found != expected:
        raise AssertionError("The resume gave another batch.")
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--buffer", type=int, default=1000)
    parser.add_argument("--far", type=int, default=1_000_000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        for shard in range(2 * (options.far // SHARD + 5)):
            numbers = np.arange(shard * SHARD, (shard + 1) * SHARD)
            tokens = pa.FixedSizeListArray.from_arrays(numbers.repeat(COLUMNS), COLUMNS)
            table = pa.table({"number": numbers, "tokens": tokens})
            parquet.write_table(table, Path(directory, f"{shard:05}.parquet"), row_group_size=1000)
        print(f"| Stream | {NEAR:,} in | {options.far:,} in | Ratio | Reading it all again |")
        print("|---|---|---|---|---|")
        for name, stream in streams(Path(directory), options.buffer).items():
            places, start = [], time.perf_counter()
            with loader(stream) as unbroken:
                batches = iter(unbroken)
                for samples in (NEAR, options.far):
                    for _ in islice(batches, samples // BATCH - unbroken.position):
                        pass
                    places.append((tsf.dumps(unbroken.state_dict()), next(batches)))
            whole = time.perf_counter() - start
            rounds = [[resume(stream, *place) for place in places] for _ in range(5)]
            near, far = map(statistics.median, zip(*rounds, strict=True))
            times = f"{near * 1e3:.0f} ms | {far * 1e3:.0f} ms | {far / near:.2f} | {whole:.0f} s"
            print(f"| {name} | {times} |", flush=True)


if __name__ == "__main__":
    main()
