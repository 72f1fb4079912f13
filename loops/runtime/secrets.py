"""Keeping tokens, keys and passwords out of snapshots and messages."""

import argparse
import types
from collections.abc import Mapping
from typing import Any

from tensorstore_fmt.internal import items_of, secrets

is_secret, masked_text, words_of = secrets.is_secret, secrets.masked_text, secrets.words_of


def masked(value: Any, name: object = "") -> Any:
    """Text, or plain containers, with each secret replaced. What has none stays the same object."""
    if is_secret(name, value):
        return secrets.MASK
    if isinstance(value, str):
        return value if (text := masked_text(value)) == value else text
    if isinstance(value, Mapping):
        given = items_of(value)
        items = {key: masked(item, key) for key, item in given.items()}
        return value if all(items[key] is item for key, item in given.items()) else items
    if isinstance(value, argparse.Namespace | types.SimpleNamespace):
        return value if (own := masked(vars(value))) is vars(value) else type(value)(**own)
    if type(value) in (list, tuple):
        # In a command line, the item before a value is its name.
        flags = ["", *(one if type(one) is str and one.startswith("--") else "" for one in value)]
        found = list(map(masked, value, flags))
        return (
            value if all(a is b for a, b in zip(found, value, strict=True)) else type(value)(found)
        )
    return value


def holds_a_secret(value: object, name: object) -> bool:
    """Whether a text does, or a small dict of texts such as a request's headers."""
    if type(value) is dict and len(value) < 64:
        return any(type(one) is str and holds_a_secret(one, key) for key, one in value.items())
    return isinstance(value, str) and masked(value, name) is not value
