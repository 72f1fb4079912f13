"""The fixed-size ends of a file, and what to say about a file that lacks them."""

import re
import struct
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from ..errors import CorruptFile, UnsupportedVersion

MAGIC = b"\x89TSF\r\n\x1a\n"
VERSION = (1, 2)
HEADER_BYTES = 64
FOOTER_BYTES = 32

_HEADER = struct.Struct("<8sHH44x")
_CHECKSUM = struct.Struct("<Q")
_FOOTER = struct.Struct("<QQQ8s")


class Footer(NamedTuple):
    offset: int
    length: int
    checksum: int


def encode_header(minor: int = 0) -> bytes:
    """A file has the lowest minor version that has all that it uses."""
    fields = _HEADER.pack(MAGIC, VERSION[0], minor)
    return fields + _CHECKSUM.pack(xxh3_64_intdigest(fields))


def decode_header(data: bytes, size: int, name: str) -> tuple[int, int]:
    """Check the first bytes of a file of `size` bytes, and return its version."""
    if not data or not MAGIC.startswith(data[: len(MAGIC)]):
        raise CorruptFile(f"{name} {_diagnose(data)}")
    if size < HEADER_BYTES + FOOTER_BYTES:
        raise CorruptFile(f"{name} is cut short after {size} bytes. Copy or download it again.")
    fields, checksum = data[: _HEADER.size], data[_HEADER.size : HEADER_BYTES]
    if checksum != _CHECKSUM.pack(xxh3_64_intdigest(fields)):
        raise CorruptFile(f"{name} is damaged: its header fails its checksum.")
    _, major, minor = _HEADER.unpack(fields)
    if major != VERSION[0]:
        raise too_new(name, (major, minor), "")
    return major, minor


def too_new(name: str, version: tuple[int, int], reason: str) -> UnsupportedVersion:
    return UnsupportedVersion(
        f"{name} has format version {version[0]}.{version[1]}{reason}, and this reader knows "
        f"versions {VERSION[0]}.0 to {VERSION[0]}.{VERSION[1]}. Upgrade tensorstore-fmt."
    )


def encode_footer(footer: Footer) -> bytes:
    return _FOOTER.pack(*footer, MAGIC)


def decode_footer(data: bytes, size: int, name: str) -> Footer:
    offset, length, checksum, magic = _FOOTER.unpack(data)
    if magic != MAGIC:
        raise CorruptFile(
            f"{name} is cut short, or its footer is damaged: its {size:,} bytes do not end as a "
            ".tsf file does. Copy or download it again."
        )
    if offset < HEADER_BYTES or offset + length + FOOTER_BYTES != size:
        raise CorruptFile(
            f"{name} is damaged: its footer describes {offset + length + FOOTER_BYTES:,} bytes "
            f"with the manifest at {offset:,}, and the file has {size:,}."
        )
    return Footer(offset, length, checksum)


# Other formats, by their first bytes. safetensors is first, because it opens with a length, which
# can look like any magic.
_SIGNATURES = {
    "safetensors": (rb"(?s).{5}\0\0\0\{", "a safetensors file"),
    "zip": (rb"PK\x03\x04|PK\x05\x06", "a zip archive, as torch.save and numpy.savez write"),
    "npy": (rb"\x93NUMPY", "a numpy .npy file"),
    "pickle": (rb"\x80[\x02-\x05]", "a pickle, as old versions of torch.save write"),
}


def other_format(head: bytes) -> str | None:
    """Which of `_SIGNATURES` a file with these first bytes has, if any."""
    return next((kind for kind, (start, _) in _SIGNATURES.items() if re.match(start, head)), None)


def _diagnose(data: bytes) -> str:
    text = data.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if not data:
        return "is empty. Whatever wrote or copied it did not finish; use another copy."
    if text.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the file itself. Run `git lfs pull`."
    if text.startswith((b"<!doctype", b"<html", b"<?xml", b"<head", b"<body", b"<error")):
        return "is an HTML or XML page, probably a server's error. Download the file again."
    if kind := other_format(data):
        return f"is {_SIGNATURES[kind][1]}, not a .tsf file. Convert it with `tsf convert`."
    if data.startswith(b"\x1f\x8b"):
        return "is compressed with gzip. Decompress it first."
    if b"TSF" in data[:8]:
        return (
            "is damaged: the magic in its header has changed, as it does in a text-mode transfer. "
            "Copy it again as binary."
        )
    if not any(data):
        return "starts with zeros in place of a header: its data never reached the disk."
    return f"is not a .tsf file, or its header is damaged: it starts with {data[:8]!r}."
