"""Every error that streamhash raises. A message names the input, the cause and the remedy."""

from importlib import import_module
from types import ModuleType


class StreamhashError(Exception):
    """The base of every error that streamhash raises."""


class InputError(StreamhashError, ValueError):
    """An argument or an input file cannot be used. Nothing was changed."""


class UnknownIdError(InputError):
    """No row of the index has a requested id."""


class DamageError(StreamhashError):
    """A file of an index or a model is missing, truncated or fails its checksum."""


class StorageError(StreamhashError, OSError):
    """The file system refused a read or a write. The last commit is intact."""


class LockedError(StreamhashError):
    """Another writer holds the index."""


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or raise an error that says how to install its extra."""
    try:
        return import_module(module)
    except ImportError as error:
        raise StreamhashError(
            f"This needs {module}, which is not installed. In the streamhash checkout, run: "
            f'pip install ".[{extra}]"'
        ) from error
