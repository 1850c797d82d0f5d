"""How much maintenance accompanies a commit."""

from enum import Enum, auto


class MaintenancePolicy(Enum):
    SKIP = auto()  # nothing: a later commit of the same bulk load does it
    DEFERRED = auto()  # only what cannot wait, because more commits follow
    INCREMENTAL = auto()  # everything that is due
    FULL = auto()  # rebuild the search index
