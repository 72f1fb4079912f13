"""What `loops` uses of this package beyond the public API. It is not for other programs.

The two packages are released together, so these names can change in any release. import-linter
keeps `loops` from importing any other private module. Importing this imports no torch.
"""

from typing import Any

from .api import check
from .checkpoints import coordinator
from .checkpoints.resolve import resolve
from .checkpoints.run import RunDirectory
from .checkpoints.staging import tensor_checksums
from .display import text_of_run
from .errors import missing_extra, some
from .file import load_with_classes
from .format.curves import Row
from .format.encoding import check_nesting
from .format.loop_record import (
    FinalWeights,
    LoopRecord,
    PhaseProgress,
    Progress,
    RankedStep,
    Score,
    Stage,
    require_loop,
    trainer_of,
)
from .format.weights import select_weights
from .frameworks import (
    CHECKPOINTED,
    COMPILED,
    folding,
    generator_state,
    is_dtensor,
    is_generator,
    local_shard,
    new_gloo_group,
    set_generator_state,
    whole_of,
)
from .frameworks.objects import items_of
from .frameworks.pretrained import model_settings
from .restore import Growable, NamedOptimizer, PartialModule, ShapedLike, load_tree
from .runtime import secrets
from .storage import create


def rank_coordinator(group: Any = None) -> coordinator.Coordinator:
    """What makes a `RunDirectory` that of all the job's ranks."""
    from .distributed.manager import RankCoordinator

    return RankCoordinator(group)
