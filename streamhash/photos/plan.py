"""Compare a library with the catalog of its index, by size and modification time. No photo is read."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from streamhash.errors import InputError
from streamhash.photos.catalog import CONTAINER_ENTRY, CatalogEntry, FileCatalog, PhotoSettings
from streamhash.photos.walk import FileStat, Walk, get_base_directory

type EntryKey = tuple[str, str]  # (directory or container, name)

# The reasons that format 1 recorded for a failed allocation and for 200-megapixel photos.
_FORMAT_1_RETRY_REASONS = ("damaged: ", "too large: over 80,000,000 pixels")


@dataclass
class SyncPlan:
    root: str
    base_directory: str
    has_containers: bool
    changed: dict[str, FileStat] = field(default_factory=dict)  # the new and changed files or containers
    outdated: dict[EntryKey, FileStat] = field(default_factory=dict)  # entries of changed files or containers
    vanished: dict[EntryKey, FileStat] = field(default_factory=dict)  # entries whose file is gone
    # The entries of a library that moved as a whole, as (old key, new key, entry).
    relocated: list[tuple[EntryKey, EntryKey, CatalogEntry]] = field(default_factory=list)
    errors: dict[str, str] = field(default_factory=dict)  # path -> why it cannot be read at present

    @property
    def is_empty(self) -> bool:
        return not (self.changed or self.vanished or self.relocated)


def plan_sync(
    catalog: FileCatalog, settings: PhotoSettings, root: str, *, with_captions: bool, can_encode: bool = True
) -> SyncPlan:
    """List `root`, which may differ from the root in `settings`, and compare it with `catalog`."""
    walk = Walk(root)
    suffix = settings.get("container_suffix")
    plan = SyncPlan(root, get_base_directory(root), bool(suffix))
    unvisited = dict.fromkeys(catalog.parents)
    if suffix:
        for directory, stats in walk.list_files((suffix,)):
            for name in sorted(stats):
                unvisited.pop(path := os.path.join(directory, name), None)
                _compare_container(plan, catalog, path, stats[name])
    else:
        retries_skipped = can_encode and not settings.get("has_columns")
        for directory, stats in walk.list_photos(with_captions):
            unvisited.pop(directory, None)
            _compare_directory(plan, catalog, directory, stats, retries_skipped)
    if root in walk.errors:
        raise InputError(f"{root} is {walk.errors[root]}. Check the path, or mount its drive.")
    for parent in unvisited:
        plan.vanished |= {(parent, name): stat for name, stat in catalog.read_stats(parent).items()}
    if inaccessible := tuple(path + os.sep for path in walk.inaccessible):
        plan.vanished = {
            key: stat
            for key, stat in plan.vanished.items()
            if not os.path.join(*key, "").startswith(inaccessible)
        }
    if root != settings["folder"]:
        _match_relocated(plan, catalog, settings.get("base_directory", settings["folder"]))
    # Without this check, one such file would load the encoder in every sync.
    denied = {path: "unreadable: Permission denied" for path in plan.changed if not os.access(path, os.R_OK)}
    for path in denied:
        del plan.changed[path]
    if denied:
        plan.outdated = {
            key: stat for key, stat in plan.outdated.items() if get_file_path(plan, key) not in denied
        }
    plan.errors = walk.errors | denied
    return plan


def get_file_path(plan: SyncPlan, key: EntryKey) -> str:
    """Return the path of the file that holds an entry's photo."""
    return key[0] if plan.has_containers else os.path.join(*key)


def log_skipped(reasons: Mapping[str, str]) -> None:
    for photo_id, reason in reasons.items():
        logging.getLogger("streamhash").warning("Skipped %r: %s", photo_id, reason)


def _compare_directory(
    plan: SyncPlan, catalog: FileCatalog, directory: str, stats: dict[str, FileStat], retries_skipped: bool
) -> None:
    known = catalog.read_stats(directory)
    if retries_skipped:
        for name, reason in catalog.read_skip_reasons(directory).items():
            if reason in _FORMAT_1_RETRY_REASONS and name in stats:
                del known[name]
    if stats == known:
        return
    for name in sorted(name for name, stat in stats.items() if stat != known.get(name)):
        plan.changed[os.path.join(directory, name)] = stats[name]
        if name in known:
            plan.outdated[directory, name] = known[name]
    plan.vanished |= {(directory, name): stat for name, stat in known.items() if name not in stats}


def _compare_container(plan: SyncPlan, catalog: FileCatalog, path: str, stat: FileStat) -> None:
    known = catalog.read_stats(path)
    if known.pop(CONTAINER_ENTRY, None) != stat:
        plan.changed[path] = stat
        plan.outdated |= {(path, name): old_stat for name, old_stat in known.items() if old_stat != stat}


def _match_relocated(plan: SyncPlan, catalog: FileCatalog, old_base_directory: str) -> None:
    """Pair vanished and new files with the same relative path and stat.

    That is the test for an unchanged file, so a library that moved as a whole need not be read.
    """
    replaced_paths = {get_file_path(plan, key) for key in plan.outdated}
    matched_paths = set()
    for old_parent in dict.fromkeys(parent for parent, _ in plan.vanished):
        relative_path = os.path.relpath(old_parent, old_base_directory)
        parent = os.path.normpath(os.path.join(plan.base_directory, relative_path))
        for name, entry in _iter_entries(catalog, old_parent):
            path = get_file_path(plan, (parent, name))
            is_match = plan.changed.get(path) == entry.stat and path not in replaced_paths
            if is_match and (old_parent, name) in plan.vanished:
                del plan.vanished[old_parent, name]
                plan.relocated.append(((old_parent, name), (parent, name), entry))
                if not plan.has_containers or name == CONTAINER_ENTRY:
                    matched_paths.add(path)
    for path in matched_paths:
        del plan.changed[path]


def _iter_entries(catalog: FileCatalog, parent: str) -> Iterator[tuple[str, CatalogEntry]]:
    skip_reasons = catalog.read_skip_reasons(parent)
    for name, stat in catalog.read_stats(parent).items():
        yield name, CatalogEntry(stat, skip_reasons.get(name))
