"""Training loops that can be stopped at any moment, and resume to the same bits.

`__init__.pyi` lists the public names. They are imported on first use, so that
`read_weights(..., framework="numpy")` needs no torch.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
