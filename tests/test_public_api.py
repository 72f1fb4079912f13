"""Programs depend on every line of public_api.txt. Add lines to it; never change or remove one.

`python -m tests.test_public_api` prints the present state.
"""

import dataclasses
import enum
import importlib
import inspect
from functools import cached_property
from pathlib import Path

import typer

from tensorstore_fmt.cli.app import app

MODULES = [
    "tensorstore_fmt",
    "tensorstore_fmt.convert",
    "tensorstore_fmt.distributed",
    "tensorstore_fmt.lightning",
    "loops",
    "loops.batches",
    "loops.events",
    "loops.gradients",
    "loops.integrations.accelerate",
    "loops.integrations.lightning",
    "loops.integrations.transformers",
    "loops.listeners",
    "loops.metrics",
    "loops.schedules",
]
# The library makes these and hands them out, so their constructors are its own business.
HANDED_OUT = ("loops.events.", "tensorstore_fmt.File", "loops.Context", "loops.Result")


def is_ours(value):
    return value.__module__.split(".")[0] in ("tensorstore_fmt", "loops")


class Opaque:
    def __repr__(self):
        return "..."


def signature(function):
    def plain(parameter):
        default = parameter.default
        simple = default is parameter.empty or isinstance(default, int | float | str | tuple | None)
        return parameter.replace(
            annotation=parameter.empty, default=default if simple else Opaque()
        )

    return str(inspect.Signature(list(map(plain, inspect.signature(function).parameters.values()))))


def describe_class(name, kind):
    if issubclass(kind, enum.Enum):
        yield from (f"{name}.{member.name} = {member.value!r}" for member in kind)
        return
    if issubclass(kind, BaseException):
        yield f"{name} is a {' and a '.join(base.__name__ for base in kind.__bases__)}"
    else:
        yield name + ("" if name.startswith(HANDED_OUT) else signature(kind))
    members = {}
    for base in filter(is_ours, reversed(kind.__mro__)):
        members |= dict.fromkeys(inspect.get_annotations(base)) | vars(base)
    if dataclasses.is_dataclass(kind):
        members |= dict.fromkeys(field.name for field in dataclasses.fields(kind))
    for key, member in sorted(members.items()):
        if not key.startswith("_"):
            is_method = inspect.isroutine(member) and not isinstance(member, cached_property)
            yield f"{name}.{key}{signature(getattr(kind, key)) if is_method else ''}"


def describe_command(name, command):
    for parameter in command.params:
        flags = [*parameter.opts, *parameter.secondary_opts]
        if parameter.param_type_name == "argument":
            yield f"{name} <{parameter.name}>"
        else:
            yield from (f"{name} {flag}" for flag in flags)
    for key, inner in sorted(getattr(command, "commands", {}).items()):
        yield from describe_command(f"{name} {key}", inner)


def describe():
    for module in map(importlib.import_module, MODULES):
        for key in sorted(module.__all__):
            name, value = f"{module.__name__}.{key}", getattr(module, key)
            if inspect.isclass(value):
                yield from describe_class(name, value)
            else:
                yield name + (signature(value) if inspect.isfunction(value) else "")
    yield from describe_command("tsf", typer.main.get_command(app))


def test_the_public_names_signatures_and_flags_are_the_pinned_ones():
    assert list(describe()) == Path(__file__).with_name("public_api.txt").read_text().splitlines()


if __name__ == "__main__":
    print(*describe(), sep="\n")
