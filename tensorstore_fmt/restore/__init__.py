"""From a lazy tree to values: new tensors, or live objects that are filled in place."""

from .adapting import Adaptation, LoadReport
from .loading import ReadPlan, load_tree
from .matching import device_for, rank_in_job, restore
from .plan import Growable, NamedOptimizer, PartialModule, PerRank, ShapedLike

__all__ = [
    "Adaptation",
    "Growable",
    "LoadReport",
    "NamedOptimizer",
    "PartialModule",
    "PerRank",
    "ReadPlan",
    "ShapedLike",
    "device_for",
    "load_tree",
    "rank_in_job",
    "restore",
]
