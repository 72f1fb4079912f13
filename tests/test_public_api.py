"""Programs depend on every line of public_api.txt. A change to one needs an upgrade step.

`python -m tests.test_public_api` prints the present state.
"""

import ast
import dataclasses
import enum
import importlib
import inspect
import re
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


# Methods that a protocol defines, which is documented once: torch's, or that of their module.
OF_A_PROTOCOL = ("state_dict", "load_state_dict", "decide", "factor", "counts")


def needs_a_docstring():
    """Each public class and function, and each method and property that overrides nobody's."""
    for module in map(importlib.import_module, MODULES):
        for key in module.__all__:
            value = getattr(module, key)
            if inspect.isfunction(value) or inspect.isclass(value):
                yield f"{module.__name__}.{key}", value
            for name in vars(value) if inspect.isclass(value) else ():
                member, foreign = getattr(value, name), (b for b in value.__mro__ if not is_ours(b))
                is_new = name not in OF_A_PROTOCOL and not any(hasattr(b, name) for b in foreign)
                is_code = inspect.isroutine(member) or isinstance(member, property)
                if is_new and is_code and not name.startswith("_"):
                    yield f"{module.__name__}.{key}.{name}", member


def lacking(value):
    text = value.__doc__ or ""
    if not text or text.startswith(f"{getattr(value, '__name__', '')}("):  # A dataclass's own.
        return ["a docstring"]
    if isinstance(value, property | cached_property) or re.search("takes the .*arguments", text):
        return []
    if not inspect.isclass(value):
        found = inspect.signature(value)
        names, returns = list(found.parameters), found.return_annotation
        if str(returns) != "None" and "NoReturn" not in str(returns):
            names.append("(Returns|Yields)")
    elif dataclasses.is_dataclass(value):
        own = inspect.get_annotations(value) if "events" in value.__module__ else None
        names = [one.name for one in dataclasses.fields(value) if own is None or one.name in own]
    elif issubclass(value, BaseException | enum.Enum) or value.__name__ in ("File", "Context"):
        names = []
    else:
        parameters = inspect.signature(value).parameters.values()
        names = [
            one.name for one in parameters if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)
        ]
    names = [name for name in names if name != "self" and not name.startswith("_")]
    return [name for name in names if not re.search(rf"^ +[\w*, ]*\b{name}\b[\w*, ]*:", text, re.M)]


def test_every_public_name_says_what_it_does_takes_and_returns():
    assert {name: lacking(value) for name, value in needs_a_docstring() if lacking(value)} == {}
    assert lacking(signature) == ["a docstring"] and lacking(needs_a_docstring) == [
        "(Returns|Yields)"
    ]


if __name__ == "__main__":
    print(*describe(), sep="\n")


def test_at_most_forty_private_names_cross_from_the_format_to_the_loop():
    sources = (Path(__file__).parent.parent / "loops").rglob("*.py")
    nodes = (node for source in sources for node in ast.walk(ast.parse(source.read_bytes())))
    imports = (one for one in nodes if getattr(one, "module", "") == "tensorstore_fmt.internal")
    assert 0 < len({alias.name for one in imports for alias in one.names}) <= 40
