from .dcp_reader import StorageReader as StorageReader
from .dcp_writer import StorageWriter as StorageWriter
from .manager import ShardedCheckpoints as ShardedCheckpoints
from .planning import PerRank as PerRank
