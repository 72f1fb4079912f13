"""What `loops` uses of this package beyond the public API. It is not for other programs.

The two packages are released together, so these names can change in any release. import-linter
keeps `loops` from importing any other private module. Importing this imports no torch.
"""

from .api import check
from .checkpoints import file_of_step, resolve
from .checkpoints.checks import CheckFiles, steps_file
from .checkpoints.history import entries_in
from .checkpoints.manager import count_tagged, stage_in
from .checkpoints.saves import fail_at_exit
from .checkpoints.staging import StagingBuffer
from .errors import missing_extra, some
from .file import load_with_classes, open_file
from .format.descriptors import Compress, checked_compress
from .format.encoding import GrowingList, check_nesting
from .format.loop_record import (
    KINDS,
    InvalidRecord,
    LoopRecord,
    PhaseProgress,
    Progress,
    Row,
    Score,
    Stage,
    read_loop,
    select_weights,
)
from .frameworks import (
    CHECKPOINTED,
    COMPILED,
    REPLICATED,
    adapt,
    generator_state,
    is_dtensor,
    is_generator,
    local_shard,
    new_gloo_group,
    set_generator_state,
    without_wrappers,
)
from .frameworks.objects import items_of
from .restore import Growable, NamedOptimizer, PartialModule, PerRank, ShapedLike, load_tree
from .runtime.threads import Worker
from .storage import without_credentials
