"""Other programs' files, in and out: safetensors, torch.save, numpy, lamp and vocabularies."""

from ..foreign.document import ConversionWarning
from .conversion import Conversion, convert, read_vocabulary, write_vocabulary
from .token_file import write_tokens

__all__ = [
    "Conversion",
    "ConversionWarning",
    "convert",
    "read_vocabulary",
    "write_tokens",
    "write_vocabulary",
]
