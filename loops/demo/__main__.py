"""The demo's command line."""

import argparse
import signal
import sys
from pathlib import Path

import tensorstore_fmt as tsf


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m loops.demo",
        description="Learn a vocabulary from a text and train a small transformer on it for about "
        "a minute. Interrupt or kill it and run it again: the weights' digest is the same.",
    )
    parser.add_argument(
        "text",
        metavar="TEXT",
        nargs="?",
        type=Path,
        help="a text file (default: the language reference that ships with Python)",
    )
    parser.add_argument(
        "--out",
        metavar="DIRECTORY",
        default="runs/demo",
        help="where the snapshots go (default: %(default)s)",
    )
    parser.add_argument(
        "--epoch-steps",
        metavar="N",
        type=int,
        default=100,
        help="steps in each epoch (default: %(default)s)",
    )
    options = parser.parse_args(arguments)
    if options.epoch_steps < 1:
        parser.error("--epoch-steps must be at least 1")
    if options.text is not None and not options.text.is_file():
        parser.error(f"there is no file {options.text}")
    try:
        from loops.demo import train

        train.train_and_report(options.text, options.out, options.epoch_steps)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except tsf.Mismatch as error:
        print(f"{error}\nTo start afresh, give another --out.", file=sys.stderr)
        return 1
    except (tsf.Error, OSError, ValueError) as error:
        print(error, file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
