"""The `tsf` command: each subcommand parses, calls the library and prints."""

from .commands import main

__all__ = ["main"]
