"""Fast, checksummed, pickle-free checkpoints. Importing this imports neither torch nor numpy."""

from .api import dumps, load, load_into, loads, open, pack, save, verify
from .checkpoints import Checkpoints
from .convert.pretrained import from_pretrained
from .errors import (
    CorruptFile,
    Error,
    LimitExceeded,
    Locked,
    Mismatch,
    MissingExtra,
    MissingFile,
    UnsupportedValue,
    UnsupportedVersion,
)
from .file import File
from .format.descriptors import ScalarType, TensorDescriptor, TensorList
from .format.limits import limits
from .frameworks.classes import register
from .restore import LoadReport
from .vocabulary import ByteSegmentEncoding

__version__ = "1.2.0"

__all__ = [
    "ByteSegmentEncoding",
    "Checkpoints",
    "CorruptFile",
    "Error",
    "File",
    "LimitExceeded",
    "LoadReport",
    "Locked",
    "Mismatch",
    "MissingExtra",
    "MissingFile",
    "ScalarType",
    "TensorDescriptor",
    "TensorList",
    "UnsupportedValue",
    "UnsupportedVersion",
    "dumps",
    "from_pretrained",
    "limits",
    "load",
    "load_into",
    "loads",
    "open",
    "pack",
    "register",
    "save",
    "verify",
]
