"""URLs, taken apart so that their credentials go to the server and nowhere else."""

import os
import re
from dataclasses import dataclass, field, replace
from urllib.parse import unquote

# A password can hold "/", as AWS's secrets do. But "host:8000/" starts none, except on S3, which
# has no ports; and neither does an access point's "arn:".
_USER = r"(?:(?<=s3://)(?!arn:)[^/:@\s]*:|(?<!s3://)[^/:@\s]*:(?![0-9]+/))"
_LOGIN = rf"(?:{_USER}[^@\s]*(?:@[^/@\s]*)*|[^/\s]*)@"
_LINK = re.compile(rf"([A-Za-z][A-Za-z0-9+.-]*)://({_LOGIN})?([^?]*)(\?.*)?", re.DOTALL)
_BETWEEN_LINKS = re.compile(r"::(?=[A-Za-z][A-Za-z0-9+.-]*(?:://|::)|/)")
_LOGIN_IN_TEXT = re.compile(rf"(?<=://){_LOGIN}")
_QUERY_IN_TEXT = re.compile(r"(://[^\s?'\"]*)\?[^\s'\"]*")
# There, "container@account" is the place and not a login.
_AZURE = ("abfs", "abfss", "az", "wasb", "wasbs")
_SECRET_VARIABLE = re.compile(r"(AWS|AZURE|FSSPEC|GOOGLE|HF)_.*(KEY|SECRET|TOKEN|PASSWORD).*")


@dataclass(frozen=True)
class Address:
    """A URL is `before`, then `path` with its login and query, then `after`.

    `before` and `after` are the other links of a chain, as in "zip://model.tsf::s3://b/all.zip".
    """

    path: str
    before: str = ""
    after: str = field(default="", repr=False)
    login: str = field(default="", repr=False)
    query: str = field(default="", repr=False)

    @property
    def scheme(self) -> str:
        return self.path.partition("://")[0]

    @property
    def is_s3(self) -> bool:
        return self.scheme in ("s3", "s3a") and not (self.before or self.after)

    @property
    def user_and_password(self) -> tuple[str, str]:
        user, _, password = self.login.removesuffix("@").partition(":")
        return unquote(user), unquote(password)

    def public(self, path: str) -> str:
        return self.before + path + without_credentials(self.after)

    def private(self, path: str) -> str:
        """This link alone, as the server needs it."""
        return path.replace("://", f"://{self.login}", 1) + self.query

    def scrub(self, text: str, *others: object) -> str:
        """A library's message, without anything that could be a credential."""
        values = re.findall(r"=([^&]{8,})", self.query)
        secrets = {*self.login.removesuffix("@").split(":"), *self.user_and_password, *values}
        secrets |= {unquote(value) for value in values}
        secrets |= {value for name, value in os.environ.items() if _SECRET_VARIABLE.match(name)}
        secrets |= {other for other in others if isinstance(other, str)}
        text = without_credentials(text)
        for secret in sorted(secrets, key=len, reverse=True):
            if len(secret) > 3:
                text = text.replace(secret, "***")
        return text


# Paths are handed out without credentials, and must still open when they are passed back.
_with_credentials: dict[str, Address] = {}


def remember(address: Address) -> None:
    if address.login or address.query:
        _with_credentials.pop(address.path, None)
        _with_credentials[address.path] = address


def parse(url: str) -> Address:
    links = _BETWEEN_LINKS.split(url)
    active = next((at for at, link in enumerate(links) if _LINK.fullmatch(link)), None)
    if active is None:
        raise ValueError(
            "A chained URL needs a protocol in it, as in simplecache::s3://bucket/key."
        )
    scheme, login, rest, query = _LINK.findall(links[active])[0]
    if scheme in _AZURE and ":" not in login:
        login, rest = "", login + rest
    path = f"{scheme.lower()}://{rest.rstrip('/')}"
    before = "".join(f"{link}::" for link in links[:active])
    after = "".join(f"::{link}" for link in links[active + 1 :])
    found = Address(path, before, after, login, query)
    if login or query:
        return found
    for known, earlier in reversed(list(_with_credentials.items())):
        if f"{path}/".startswith(f"{known}/"):
            return replace(found, login=earlier.login, query=earlier.query)
    return found


def without_credentials(text: str) -> str:
    return _QUERY_IN_TEXT.sub(r"\1", _LOGIN_IN_TEXT.sub("", text))
