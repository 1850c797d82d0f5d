"""The index directory: reading and replacing the manifest, and naming and finding data files."""

import json
import os
import re
import secrets
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from streamhash.errors import InputError
from streamhash.io import disk
from streamhash.io.lock import LOCK_NAME
from streamhash.io.sections import JsonObject, create_damage_error
from streamhash.runtime.threads import run_threads
from streamhash.store.schema import DATA_FILE_SUFFIX, MANIFEST_NAME, MODEL_FILE, decode_manifest

_SYNC_THREAD_COUNT = 8
_DATA_FILE_PATTERN = re.compile(r"[a-z]+-[0-9a-f]{16}" + re.escape(DATA_FILE_SUFFIX))
_TEMPORARY_FILE_PATTERN = re.compile(re.escape(MANIFEST_NAME) + r"\.[0-9a-f]{16}\.tmp")


def create_file_path(directory: Path, kind: str) -> Path:
    """Return a unique path, so that a retried task or a later writer never collides with an old file."""
    return directory / f"{kind}-{secrets.token_hex(8)}{DATA_FILE_SUFFIX}"


def is_index_file(name: str) -> bool:
    return bool(_DATA_FILE_PATTERN.fullmatch(name) or _TEMPORARY_FILE_PATTERN.fullmatch(name))


def resolve_index_path(path: str | os.PathLike[str]) -> Path:
    """Return an absolute path, which stays valid in another process or working directory."""
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"The path of an index must be a string or a Path, got {type(path).__name__}.")
    return Path(os.path.expanduser(path)).absolute()


def validate_new_index_path(path: str | os.PathLike[str]) -> Path:
    """Return the directory for a new index, or raise if it holds anything that matters."""
    directory = resolve_index_path(path)
    if (directory / MANIFEST_NAME).exists():
        raise InputError(f"There is already an index at {directory}. Add to it, or choose another path.")
    if directory.exists() and not directory.is_dir():
        raise InputError(f"{directory} already exists and is a file. Choose a new or an empty directory.")
    with disk.translate_os_errors("create an index in", directory):
        names = os.listdir(directory) if directory.is_dir() else []
    for name in names:
        # An interrupted create_index can leave only a model, a temporary manifest and a lock.
        is_orphan = is_index_file(name) and name.startswith((MODEL_FILE, MANIFEST_NAME))
        if not (is_orphan or name in (LOCK_NAME, "lost+found") or name.startswith(".")):
            raise InputError(
                f"{directory} already exists and holds {name}. Choose a new or an empty directory."
            )
    return directory


def read_manifest(directory: Path) -> bytes:
    """Return the manifest of the latest commit, not yet verified."""
    try:
        with open(f"{directory}/{MANIFEST_NAME}", "rb", buffering=0) as file:
            return file.readall()
    except FileNotFoundError, NotADirectoryError:
        if directory.is_dir() and any(map(_DATA_FILE_PATTERN.fullmatch, os.listdir(directory))):
            raise create_damage_error(directory / MANIFEST_NAME, "it is missing") from None
        raise InputError(
            f"There is no index at {directory}: it has no {MANIFEST_NAME}. Check the path, or build one."
        ) from None
    except OSError:
        with disk.translate_os_errors("read", directory / MANIFEST_NAME):
            raise


def read_index_state(path: str | os.PathLike[str]) -> tuple[JsonObject, int]:
    """Return the user metadata and the live row count of the latest commit, reading no other file."""
    directory = resolve_index_path(path)
    manifest = decode_manifest(directory / MANIFEST_NAME, read_manifest(directory))
    return manifest.state.user_metadata, sum(shard.live_row_count for shard in manifest.shards)


def write_manifest(directory: Path, data: bytes, new_paths: Sequence[Path] = ()) -> None:
    """Replace the manifest, once `data`, the files at `new_paths` and their names are all durable."""
    with disk.write_atomically(directory / MANIFEST_NAME) as temporary_path:
        disk.create_file(temporary_path)
        disk.write_file(temporary_path, 0, data)
        # Their order does not matter, and a drive can serve concurrent syncs with one flush.
        run_threads(disk.sync_file, [*new_paths, temporary_path, directory], _SYNC_THREAD_COUNT)


def list_orphan_files(directory: Path, referenced_names: Collection[str]) -> list[Path]:
    """Return the files that streamhash named and that are not in `referenced_names`."""
    with disk.translate_os_errors("read", directory):
        names = os.listdir(directory)
    return [directory / name for name in names if name not in referenced_names and is_index_file(name)]


def to_json_value(name: str, value: object) -> Any:
    """Return a copy of the argument `name` as it will be read back from the manifest."""

    def convert_array(item: object) -> object:
        if not hasattr(item, "tolist"):
            raise TypeError(f"got {item!r}")
        return item.tolist()

    try:
        return json.loads(json.dumps(value, default=convert_array))
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{name} must consist of numbers, strings, lists and dicts: {error}.") from error
