"""Keeping tokens, keys and passwords out of snapshots and messages."""

import argparse
import re
import types
from collections.abc import Mapping
from typing import Any

from tensorstore_fmt.internal import items_of

MASK = "***"
_WORDS = re.compile(r"[A-Z]+(?![a-z])|[A-Za-z][a-z]*")
_SERVICES = "hf|hub|huggingface|face|api|auth|access|secret|private|wandb|aws|openai|github|gh"
_BY_NAME = re.compile(
    r"(.* )?(password|passwd|passphrase|secrets?|credentials?|apikey|authorization|cookie|dsn"
    rf"|({_SERVICES}|account|license|ssh) key( id)?|connection string|webhook( url)?"
    r"|(db|database|sql|smtp|mail|redis|proxy|user|admin) (pass|pwd|pw)"
    rf"|({_SERVICES}|bearer|session|refresh|security|sas|slack|bot|neptune) token)|token|auth"
)
_IF_IT_LOOKS_RANDOM = re.compile(r"(.* )?(token|key|pass|pwd)")
_RANDOM = re.compile(r"(?=.*[0-9])(?=.*[A-Za-z])[A-Za-z0-9+/=_.:-]{20,}")
_IN_TEXT = re.compile(
    r"(?<=://)[^/\s'\"@:]*(:[^\s'\"@]*)?(?=@)"
    r"|\bhf_[A-Za-z0-9]{30,}|\bsk-[A-Za-z0-9_-]{20,}|\b(gh[opsu]|github_pat)_\w{20,}"
    r"|\b(AKIA|ASIA)[A-Z0-9]{16}\b|\bxox[abp]-[\w-]{10,}|\beyJ[\w-]+\.[\w-]+\.[\w-]*"
    r"|(?<=Bearer )[\w.~+/=-]+|(?<=hooks\.slack\.com/)[\w/]+|(?<=/api/webhooks/)[\w/-]+"
)
_ASSIGNED = re.compile(
    r"(?<![\w-])(?P<query>[?&])?(?P<name>[\w-]{1,64})['\"]?(=|: ?)['\"]?(?P<value>[^\s'\"&,)}]+)"
)
_IN_A_QUERY = re.compile(
    r"([?&](sig|signature|key|token|x-amz-[\w-]+|x-goog-[\w-]+|expires|s[et])=)[^\s'\"&]*", re.I
)


def words_of(name: object) -> str:
    """A name in any style as lower-case words."""
    return " ".join(_WORDS.findall(str(name))).lower()


def is_secret(name: object, value: object) -> bool:
    """A tokenizer's `pad_token` is none, and neither is a switch such as `use_auth_token=True`."""
    if isinstance(value, bool | None):
        return False
    words = words_of(name)
    if _BY_NAME.fullmatch(words):
        return isinstance(value, str | bytes) or not words.endswith(("token", "key"))
    is_random = isinstance(value, str) and _RANDOM.fullmatch(value)
    return bool(is_random and _IF_IT_LOOKS_RANDOM.fullmatch(words))


def masked_text(text: str) -> str:
    """The text without a URL's login and signature, well-known tokens, or `password=...`."""

    def assignment(found: re.Match[str]) -> str:
        if not is_secret(found["name"], found["value"]) or found["value"] in (
            "None",
            "True",
            "False",
        ):
            return found[0]
        return found[0].removesuffix(found["value"]) + MASK

    text = _IN_A_QUERY.sub(rf"\1{MASK}", _IN_TEXT.sub(MASK, text))
    return _ASSIGNED.sub(assignment, text)


def masked(value: Any, name: object = "") -> Any:
    """Text, or plain containers, with each secret replaced. What has none stays the same object."""
    if is_secret(name, value):
        return MASK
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
