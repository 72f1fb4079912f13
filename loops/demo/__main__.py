"""The demo's command line."""

import argparse
import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path

import tensorstore_fmt as tsf


def start_again() -> None:
    """Replace this process by a new one. As after a kill, nothing is saved or cleaned up."""
    os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])


def main(arguments: list[str] | None = None, preempt: Callable[[], None] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m loops.demo",
        description="Learn a vocabulary from a text and train a small transformer on it for about "
        "a minute. It is preempted once, and verifies its resume. Interrupt or kill it too, and "
        "run it again: the weights' digest is the same.",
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
    parser.add_argument("--unbroken", action="store_true", help="do not preempt the run")
    options = parser.parse_args(arguments)
    preempt = preempt if os.name == "posix" and not options.unbroken else None
    if options.epoch_steps < 1:
        parser.error("--epoch-steps must be at least 1")
    if options.text is not None and not options.text.is_file():
        parser.error(f"there is no file {options.text}")
    try:
        from loops.demo import train

        train.train_and_report(options.text, options.out, options.epoch_steps, preempt)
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
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    sys.exit(main(preempt=start_again))
