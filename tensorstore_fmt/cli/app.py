"""The whole command, with all its subcommands."""

from .commands import COMMANDS, app_with

app = app_with(COMMANDS)
