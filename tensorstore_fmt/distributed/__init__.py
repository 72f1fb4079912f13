"""Checkpoints that all ranks of a `torch.distributed` job write and read together."""

import lazy_loader

# torch.distributed.checkpoint is slow to import, and a loop does not need it.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
