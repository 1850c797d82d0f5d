"""Lists the files of a directory or glob in natural order, and finds their sidecar files."""

import glob
import os
import re
from collections import defaultdict
from collections.abc import Iterable

from natsort import natsort_keygen, ns

from streamhash.errors import InputError
from streamhash.readers.location import Location, get_suffix, is_zarr_store, wrap_read_errors
from streamhash.readers.names import Role
from streamhash.readers.open import ARRAY_SUFFIXES, TABLE_SUFFIXES, TEXT_SUFFIXES

_get_natural_key = natsort_keygen(alg=ns.IGNORECASE)
_SIDECAR_SUFFIXES = {".csv", ".tsv", ".txt", ".ids", ".labels", ".list", ".npy", ".parquet"}
_ROLE_WORD = re.compile(r"(?<![a-z])(id|label)s?(?![a-z])")
_CLIP_DIRECTORIES = ("img_emb", "text_emb")
_IGNORED_NAME = re.compile(
    r"[._].*|cache-\w+\.arrow"
)  # hidden files, and the caches of Hugging Face datasets


def sort_naturally(paths: Iterable[str]) -> list[str]:
    """Sort `paths` with part-2 before part-10."""
    return sorted(paths, key=lambda path: (_get_natural_key(os.path.splitext(path)[0]), path))


def list_files(location: Location, role: Role) -> list[Location]:
    """Return the files at `location` that contain `role`."""
    if role in ("features", "codes"):
        location = _resolve_clip_directory(location)
    if not location.is_multi_file():
        return [location]
    with wrap_read_errors(location.path):
        paths = _list_url(location.path) if location.is_url else _list_local(location.path)
    expected_role = role if role in ("ids", "labels") else None
    paths = [path for path in paths if get_file_role(path) == expected_role] or paths
    suffixes = set(map(get_suffix, paths))
    if role in ("features", "codes"):  # beside arrays, tables are metadata; beside tables, text files are
        suffixes = suffixes & ARRAY_SUFFIXES - {".zip"} or suffixes & TABLE_SUFFIXES or suffixes
    if not paths:
        raise InputError(
            f"{location.path} contains no files of {role} in a supported format. Check the path."
        )
    if len(suffixes) > 1:
        raise InputError(
            f"{location.path} mixes {' and '.join(sorted(suffixes))} files. Select one format with a pattern "
            f"such as '*{max(suffixes)}'."
        )
    return [Location(path, location.name) for path in sort_naturally(paths) if get_suffix(path) in suffixes]


def get_file_role(path: str) -> str | None:
    """Return "ids" for a name like part-1.ids.txt, "labels" for one like labels_1.npy, and otherwise None."""
    match = _ROLE_WORD.search(os.path.basename(path).lower())
    return f"{match[1]}s" if match else None


def _list_url(url: str) -> list[str]:
    import fsspec

    filesystem, pattern = fsspec.url_to_fs(url)
    filesystem.invalidate_cache()  # fsspec would reuse the listings of an earlier call
    if "*" in url:
        return [filesystem.unstrip_protocol(path) for path in filesystem.glob(pattern)]
    return [
        filesystem.unstrip_protocol(path)
        for path in filesystem.find(pattern)
        if get_suffix(path) in TABLE_SUFFIXES
        and not re.search(r"/[._]", path.removeprefix(pattern.rstrip("/")))
    ]


def _list_local(pattern: str) -> list[str]:
    """Return the matches of a glob, or a directory's data files, or else those of its subdirectories."""
    if not os.path.isdir(pattern):
        return [
            path for path in glob.glob(pattern, recursive=True) if os.path.isfile(path) or is_zarr_store(path)
        ]
    with os.scandir(pattern) as scan:
        entries = [entry for entry in scan if not _IGNORED_NAME.fullmatch(entry.name)]
    binary_suffixes = ARRAY_SUFFIXES | TABLE_SUFFIXES
    suffixes = binary_suffixes | TEXT_SUFFIXES | _SIDECAR_SUFFIXES
    stores = [entry.path for entry in entries if entry.is_dir() and is_zarr_store(entry.path)]
    files = [e.path for e in entries if not e.is_dir() and get_suffix(e.name) in suffixes]
    if stores or any(get_suffix(file) in binary_suffixes for file in files):
        return files + stores
    return [path for e in entries if e.is_dir(follow_symlinks=False) for path in _list_local(e.path)] or files


def _resolve_clip_directory(location: Location) -> Location:
    """In clip-retrieval's output, DIRECTORY means img_emb/ and DIRECTORY:text_emb means text_emb/."""
    for name in (location.name,) if location.name else _CLIP_DIRECTORIES:
        if name in _CLIP_DIRECTORIES and os.path.isdir(os.path.join(location.path, name)):
            return Location(os.path.join(location.path, name))
    return location


def find_clip_metadata(paths: list[str]) -> list[str] | None:
    """Pair each img_emb/img_emb_7.npy of clip-retrieval's output with metadata/metadata_7.parquet."""
    root, view = os.path.split(os.path.dirname(paths[0]))
    directory = os.path.join(root, "metadata")
    if view not in _CLIP_DIRECTORIES or not os.path.isdir(directory):
        return None
    stems = [os.path.splitext(os.path.basename(path))[0].replace(view, "metadata") for path in paths]
    metadata_paths = [os.path.join(directory, f"{stem}.parquet") for stem in stems]
    for path in metadata_paths:
        if not os.path.isfile(path):
            raise InputError(f"{path} is missing, so metadata and rows would be misaligned. Restore it.")
    return metadata_paths


def find_sidecars(paths: list[str], role: Role) -> list[str] | None:
    """Return each file's sidecar of ids or labels, or None if no file has one.

    part-1.npy matches part-1.ids.txt, ids_part-1.npy or ids_1.txt, and for ids also part-1.txt.
    """
    candidates: dict[tuple[str, str], list[str]] = defaultdict(list)
    excluded = set(paths)
    for directory in {os.path.dirname(path) for path in paths if "://" not in path}:
        for name in sorted(os.listdir(directory)):
            path, suffix = os.path.join(directory, name), get_suffix(name)
            if suffix in _SIDECAR_SUFFIXES and path not in excluded and not _IGNORED_NAME.fullmatch(name):
                key = directory, _ROLE_WORD.sub("", _get_stem(name)).strip("._- ")
                if get_file_role(name) == role:
                    candidates[key].insert(0, path)
                elif get_file_role(name) is None and role == "ids" and suffix != ".npy":
                    candidates[key].append(path)
    sidecars: dict[str, str] = {}  # the data file of each sidecar
    for path in paths:
        directory, stem = os.path.dirname(path), _get_stem(path).strip("._- ")
        matches = candidates[directory, stem]
        if not matches and (len(paths) == 1 or re.search(r"\d", stem)):  # ids.txt cannot match several files
            matches = list(filter(get_file_role, candidates[directory, re.sub(r"^\D*", "", stem)]))
        if matches:
            sidecars.setdefault(matches[0], path)
    if sidecars and (unmatched := excluded - set(sidecars.values())):
        raise InputError(f"{min(unmatched)} has no sidecar file of {role}, but other files do. Add one.")
    return list(sidecars) or None


def _get_stem(path: str) -> str:
    return os.path.basename(path).lower().rpartition(get_suffix(path) or ".")[0]
