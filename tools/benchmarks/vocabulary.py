"""Vocabularies beside tiktoken and tokenizers: tokens needed and speed, on held-out text.

    python -m tools.benchmarks.vocabulary [TEXT]

TEXT is a UTF-8 file; by default, the reference text that ships with Python. The first three
quarters are for training. Exits with 1 if a goal is missed.
"""

import argparse
import json
import os
import statistics
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics

os.environ["TOKENIZERS_PARALLELISM"] = "false"

import tiktoken
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from tensorstore_fmt.foreign.tiktoken import PATTERNS
from tensorstore_fmt.foreign.tokenizers import from_tokenizer_json
from tensorstore_fmt.vocabulary import ByteSegmentEncoding

SIZE = 4096
ROUNDS = 9
TIMED_BYTES = 2_000_000


def train_bpe(text: str) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=SIZE, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([text], trainer)
    return tokenizer


def timed(function, *args):
    start = time.perf_counter()
    result = function(*args)
    return result, time.perf_counter() - start


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", nargs="?", type=Path)
    path = parser.parse_args().text
    text = path.read_bytes().decode() if path else "\n".join(topics.values())
    split = len(text) * 3 // 4
    seen, held_out = text[:split], text[split:]

    ours, our_seconds = timed(ByteSegmentEncoding.train, seen, SIZE)
    bpe, bpe_seconds = timed(train_bpe, seen)
    ranks = dict(from_tokenizer_json(json.loads(bpe.to_str())).encoding)
    peer = tiktoken.Encoding(
        "bpe", pat_str=PATTERNS["gpt2"], mergeable_ranks=ranks, special_tokens={}
    )
    # Each gives its ids in the fastest form that it has.
    encoders = {
        "tensorstore-fmt": ours.encode,
        "tiktoken": peer.encode_to_numpy,
        "tokenizers": lambda text: bpe.encode_batch_fast([text])[0].ids,
    }
    tokens = {name: len(encode(held_out)) for name, encode in encoders.items()}

    size = len(held_out.encode())
    repeats = max(1, TIMED_BYTES // size)
    seconds = {name: [] for name in encoders}
    for _ in range(ROUNDS):
        for name, encode in encoders.items():
            seconds[name].append(sum(timed(encode, held_out)[1] for _ in range(repeats)))
    speed = {name: size * repeats / statistics.median(seconds[name]) / 1e6 for name in encoders}

    print(f"Trained on {len(seen.encode()):,} bytes; {size:,} held out; one thread.\n")
    print("| | Ids | Tokens | Encoding, MB/s | Training, s |\n|---|---|---|---|---|")
    for name, ids, training in [
        ("tensorstore-fmt", ours.size, f"{our_seconds:.1f}"),
        ("tiktoken", peer.n_vocab, ""),
        ("tokenizers", bpe.get_vocab_size(), f"{bpe_seconds:.1f}"),
    ]:
        print(f"| {name} | {ids:,} | {tokens[name]:,} | {speed[name]:.1f} | {training} |")
    fewer = tokens["tensorstore-fmt"] / tokens["tokenizers"]
    faster = speed["tensorstore-fmt"] / speed["tiktoken"]
    print(f"\nTokens: {fewer:.3f} of byte-level BPE's (goal: at most 1).")
    print(f"Speed: {faster:.2f} times tiktoken's (goal: at least 1).")
    return int(fewer > 1 or faster < 1)


if __name__ == "__main__":
    sys.exit(main())
