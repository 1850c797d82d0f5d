"""The only dispatch on file format. Each reader is imported when it is first needed."""

import os
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import TYPE_CHECKING, NamedTuple

from streamhash.core.source import RowArray, is_real_dtype
from streamhash.errors import InputError
from streamhash.readers.location import Location, wrap_read_errors
from streamhash.readers.names import (
    CODE_NAMES,
    ID_NAMES,
    LABEL_NAMES,
    Role,
    choose_vector_name,
    find_name,
    normalize_name,
)

if TYPE_CHECKING:
    from streamhash.readers.formats.table import Table

INGEST_TABLE_NAME = "rows.parquet"  # the ids, labels and columns that `ingest` keeps inside a zarr store
INGEST_ATTRIBUTE = "streamhash_rows"  # marks a store that has that table


def _index_by_suffix(readers: dict[str, str]) -> dict[str, str]:
    return {suffix: reader for reader, suffixes in readers.items() for suffix in suffixes.split()}


# "module.function" in streamhash.readers.formats. Array readers return a RowArray for each name in the file.
_FLAT_READERS = _index_by_suffix(
    {
        "binary.open_npy": ".npy",
        "binary.open_texmex": ".fvecs .bvecs .ivecs",
        "binary.open_big_ann": ".fbin .u8bin .i8bin .ibin .f16bin",
    }
)
_ARRAY_READERS = _FLAT_READERS | _index_by_suffix(
    {
        "binary.open_npz": ".npz",
        "binary.open_safetensors": ".safetensors",
        "zarr.open_zarr": ".zarr .zip",
        "hdf5.open_hdf5": ".h5 .hdf5 .hdf",
        "matlab.open_matlab": ".mat",
        "sparse.open_matrix_market": ".mtx",
    }
)
_TABLE_READERS = _index_by_suffix(
    {
        "parquet.ParquetTable": ".parquet .pq",
        "arrow.open_arrow": ".arrow .arrows .feather .ipc",
        "arrow.open_json_lines": ".jsonl .ndjson .json",
    }
)
FLAT_SUFFIXES = set(_FLAT_READERS)
ARRAY_SUFFIXES = set(_ARRAY_READERS)
TEXT_SUFFIXES = {".csv", ".tsv", ".txt", ".jsonl", ".ndjson"}
TABLE_SUFFIXES = set(_TABLE_READERS) - TEXT_SUFFIXES - {".json"}
_URL_SUFFIXES = (".zarr", ".parquet", ".pq")
_BENCHMARK_LAYOUT = {"train", "test", "neighbors"}  # ann-benchmarks


class OpenedTable(NamedTuple):
    table: Table
    selector: str | None  # the NAME of FILE:NAME, or the array that was chosen from a container


def _get_reader(name: str) -> Callable:
    module, function = name.split(".")
    return getattr(import_module(f"streamhash.readers.formats.{module}"), function)


def open_arrays(location: Location) -> dict[str, RowArray]:
    """Open the arrays of a file whose suffix is in ARRAY_SUFFIXES, without reading their values."""
    with wrap_read_errors(location.path):
        return _get_reader(_ARRAY_READERS[location.suffix])(location)


def open_table(
    location: Location, role: Role, row_count: int | None = None, *, queries: bool = False
) -> OpenedTable:
    """Open one file of any format. `role` and the expected `row_count` select among a container's arrays."""
    suffix = location.suffix
    if location.is_url and suffix not in _URL_SUFFIXES:
        raise InputError(
            f"Only zarr and Parquet are read by URL. Copy {location.path} to a local disk first."
        )
    with wrap_read_errors(location.path):
        if role not in ("features", "codes") and (table_location := find_ingest_table(location)):
            return open_table(table_location, role)
        if suffix in ARRAY_SUFFIXES:
            return _open_container(location, role, row_count, queries)
        if suffix in _TABLE_READERS:
            return OpenedTable(_get_reader(_TABLE_READERS[suffix])(location), location.name)
        if suffix in TEXT_SUFFIXES or (role != "features" and suffix not in (".pt", ".pth", ".pkl", ".xlsx")):
            return OpenedTable(_get_reader("text.TextTable")(location, role), location.name)
    suffixes = " ".join([*_ARRAY_READERS, *_TABLE_READERS, ".csv .tsv .txt"])
    raise InputError(f"{location.path} has an unsupported format. Convert it to one of: {suffixes}.")


def _open_container(location: Location, role: Role, row_count: int | None, queries: bool) -> OpenedTable:
    """Choose the array for `role`, and form a table of it and the other arrays that have as many rows."""
    from streamhash.readers.formats.array_table import ArrayTable

    arrays = open_arrays(location)
    if role in ("features", "codes"):
        name = _choose_array(arrays, location, _list_feature_arrays(arrays, role, queries), role)
        array = arrays[name]
        if array.shape in ((0,), (0, 0)):  # an empty part, saved without its dimension
            arrays[name] = array[:0].reshape(0, 0)
        elif len(array.shape) == 1 and (role == "features" or array.dtype.itemsize == 1):
            arrays[name] = array[:][None]  # one vector or code
        row_count = (arrays[name].shape or (0,))[0]
        return OpenedTable(ArrayTable(arrays, location.path, row_count, name), name)
    selected = location.name or find_name(arrays, {"ids": ID_NAMES, "labels": LABEL_NAMES}.get(role, ()))
    selected = selected and _choose_array(arrays, location, [selected], role)
    shapes = [array.shape for key, array in arrays.items() if array.shape and selected in (None, key)]
    counts = {_count_rows(shape, row_count, is_matlab=location.suffix == ".mat") for shape in shapes}
    if selected is None and role == "labels":
        matching = [key for key, array in arrays.items() if row_count in array.shape and key not in ID_NAMES]
        selected = matching[0] if len(matching) == 1 else None
    if row_count is None or row_count not in counts:
        if len(counts) != 1:
            raise _create_choice_error(arrays, location, list(arrays), role)
        row_count = counts.pop()
    return OpenedTable(ArrayTable(arrays, location.path, row_count, selected), selected)


def find_ingest_table(location: Location) -> Location | None:
    """Return the location of the table that `ingest` wrote into a zarr store, if it wrote one."""
    if location.suffix != ".zarr" or (
        not location.is_url and not os.path.exists(f"{location.path}/zarr.json")
    ):
        return None
    import zarr

    with wrap_read_errors(location.path):
        has_table = INGEST_ATTRIBUTE in zarr.open(location.path, mode="r").attrs
    return Location(f"{location.path.rstrip('/')}/{INGEST_TABLE_NAME}", location.name) if has_table else None


def _count_rows(shape: tuple[int, ...], expected: int | None, *, is_matlab: bool) -> int:
    """Return the length of the axis that has one entry per row. In MATLAB it may be either."""
    if len(shape) != 2 or shape[0] == expected:
        return shape[0]
    return shape[1] if shape[0] == 1 or (is_matlab and shape[1] == expected) else shape[0]


def _list_feature_arrays(arrays: dict[str, RowArray], role: Role, queries: bool) -> list[str]:
    if arrays.keys() >= _BENCHMARK_LAYOUT:
        return ["test" if queries else "train"]
    if role == "codes" and (name := find_name(arrays, CODE_NAMES)):
        return [name]
    names = [name for name in arrays if normalize_name(name) not in ID_NAMES[:2] + LABEL_NAMES]
    matrices = [name for name in names if len(arrays[name].shape) == 2 and is_real_dtype(arrays[name].dtype)]
    candidates = (
        [name for name in matrices if 1 not in arrays[name].shape] or matrices or names or list(arrays)
    )
    return [name] if (name := choose_vector_name(candidates)) else candidates


def _choose_array(
    arrays: dict[str, RowArray], location: Location, candidates: Sequence[str], role: Role
) -> str:
    """Return the name that `location` requests, or else the only candidate."""
    if location.name is None and len(candidates) == 1:
        return candidates[0]
    if location.name is not None:
        requested = location.name.strip("/")
        if (
            name := requested if requested in arrays else find_name(arrays, [normalize_name(requested)])
        ) is not None:
            return name
    raise _create_choice_error(arrays, location, list(arrays) if location.name else candidates, role)


def _create_choice_error(
    arrays: dict[str, RowArray], location: Location, names: Sequence[str], role: Role
) -> InputError:
    if not any(names):
        return InputError(f"{location.path} has no named arrays, so {location} selects no {role}.")
    choices = ", ".join(f"{name} {arrays[name].shape}" for name in names[:30]) + ", ..." * (len(names) > 30)
    problem = f"has no array {location.name!r}" if location.name else f"has several candidates for the {role}"
    return InputError(
        f"{location.path} {problem}. Select one, as in {location.path}:{names[0]}, from: {choices}."
    )
