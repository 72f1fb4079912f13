"""Telling tokens, keys and passwords from other settings, so that none is stored or shown."""

import json
import re
from typing import Any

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
_SPECIAL_TOKEN = re.compile(r"(bos|eos|unk|sep|pad|cls|mask)_token")
_MARKUP = re.compile(r"\s*(<.*>|\[.*\])\s*")
_LOCATION = re.compile(r"(.* )?(path|url|uri|endpoint)")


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


def without_secrets(text: str) -> str:
    """A JSON file of a model's settings without its credentials. One that has none is unchanged."""

    def clean(value: Any, name: str = "") -> Any:
        if isinstance(value, dict):
            return {k: clean(v, k) for k, v in value.items() if not _is_credential(k, v)}
        if isinstance(value, list):
            return [clean(item, name) for item in value]
        is_location = isinstance(value, str) and _LOCATION.fullmatch(words_of(name))
        return masked_text(value) if is_location else value

    try:
        cleaned = clean(content := json.loads(text))
    except (ValueError, RecursionError):  # Its library reports a malformed file.
        return text
    return text if cleaned == content else json.dumps(cleaned, indent=2) + "\n"


def _is_credential(name: str, value: object) -> bool:
    """A label called "password" has a number, and a tokenizer's `bot_token` is like "<bot>"."""
    if not isinstance(value, str | dict | list) or _SPECIAL_TOKEN.fullmatch(name):
        return False
    return is_secret(name, value) and not (isinstance(value, str) and _MARKUP.fullmatch(value))
