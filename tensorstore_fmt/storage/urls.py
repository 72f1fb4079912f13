"""URLs, taken apart so that their credentials go to the server and nowhere else."""

import os
import re
from dataclasses import dataclass, field, replace
from urllib.parse import unquote

# A password can hold "/", as AWS's secrets do. But "host:8000/" starts none, except on S3, which
# has no ports; and neither does an access point's "arn:".
_ON_S3 = r"(?i:(?<=s3://)|(?<=s3a://))"
_USER = rf"(?:{_ON_S3}(?!arn:)[^/:@\s]*:|(?!{_ON_S3})[^/:@\s]*:(?![0-9]+[/\s]))"
_NO_CHAIN = r"(?!:(?:[\w+.-]+::)*[\w+.-]+://)"
_LOGIN = rf"(?:{_USER}{_NO_CHAIN}(?:[^@\s]*|[^/@\n]*)(?:@[^/@\s]*)*|[^/\s]*)@"
_LINK = re.compile(rf"([A-Za-z][A-Za-z0-9+.-]*)://({_LOGIN})?([^?]*)(\?.*)?", re.DOTALL)
_BETWEEN_LINKS = re.compile(r"::(?=[A-Za-z][A-Za-z0-9+.-]*(?:://|::)|/)")
_LOGIN_IN_TEXT = re.compile(rf"(?<=://){_LOGIN}")
# A query may hold spaces before its last field. A quote ends it only at the end of a word.
_QUERY = r"\?(?:(?:(?!://).)*&[\w.-]+=)?(?:[^\s'\"]|['\"](?=[\w%&=]))+"
_QUERY_IN_TEXT = re.compile(rf"(://[^?\n]*){_QUERY}")
# Libraries also print a path and its query without the host.
_BARE_QUERY = re.compile(rf"(?=\?[\w.-]+=){_QUERY}")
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
        links = [
            self,
            *(parse(link) for link in _BETWEEN_LINKS.split(self.after) if _LINK.fullmatch(link)),
        ]
        logins, queries = [link.login for link in links], [link.query for link in links]
        # A library may take a URL apart in the middle of a password, and print one piece.
        secrets = {piece for login in logins for piece in re.split(r"[:/@?#]", login)}
        secrets |= {part for link in links for part in link.user_and_password}
        secrets |= {value for query in queries for value in re.findall(r"=([^&]{8,})", query)}
        secrets |= {unquote(secret) for secret in secrets}
        secrets |= {value for name, value in os.environ.items() if _SECRET_VARIABLE.match(name)}
        secrets |= {other for other in others if isinstance(other, str)}
        text = _BARE_QUERY.sub("", without_credentials(text))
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


def refuse_if_collapsed(path: str) -> None:
    """`Path` makes "s3:/" of "s3://". A URL's credentials would become the name of a folder."""
    url = re.sub(r"^((?:[\w+.-]+::)*[A-Za-z][\w+.-]+:/)(?!/)", r"\1/", path)
    if url != path and (shown := without_credentials(url)) != url:
        raise ValueError(f"{shown} is given with one slash. Give a URL as a str, not as a Path.")


def without_credentials(text: str) -> str:
    """A URL, or any text with URLs in it, without their logins and queries."""
    return _QUERY_IN_TEXT.sub(r"\1", _LOGIN_IN_TEXT.sub("", text))
