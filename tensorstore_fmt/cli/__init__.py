"""The `tsf` command: each subcommand parses, calls the library and prints."""

from .app import main

__all__ = ["main"]
