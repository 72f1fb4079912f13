"""What `loops` uses of this package beyond the public API. It is not for other programs.

The two packages are released together, so these names can change in any release. import-linter
keeps `loops` from importing any other private module. Importing this imports no torch.
"""

from .api import check
from .checkpoints import file_of_step, resolve
from .checkpoints.checks import CheckFiles, steps_file
from .checkpoints.history import entries_in
from .checkpoints.manager import read_on_all
from .checkpoints.runs import (
    abandon_weights_after,
    count_tagged,
    holds,
    keep_weights,
    pin_steps,
    stage_in,
    wait_for_weights,
)
from .checkpoints.saves import fail_at_exit
from .checkpoints.staging import StagingBuffer
from .errors import missing_extra, some, span
from .file import load_with_classes, open_file
from .format.descriptors import Compress, checked_compress
from .format.encoding import GrowingList, check_nesting
from .format.loop_record import (
    KINDS,
    InvalidRecord,
    Leader,
    LoopRecord,
    Origin,
    PhaseProgress,
    Progress,
    Row,
    Score,
    Stage,
    read_loop,
    read_origins,
    select_weights,
)
from .format.tree import map_leaves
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
from .storage import create, locate, without_credentials
