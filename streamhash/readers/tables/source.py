"""TableSource: the features of a table or of a set of files, with their ids, labels and columns."""

import logging
import warnings
from collections.abc import Sequence
from copy import copy
from functools import cached_property
from itertools import zip_longest
from string import digits

import numpy as np
from xxhash import xxh3_64

from streamhash.core.columns import Columns
from streamhash.core.ids import IdColumn
from streamhash.core.labels import Labels, concatenate_labels
from streamhash.core.source import RowArray, Source
from streamhash.errors import InputError
from streamhash.readers.formats.array_table import ArrayTable
from streamhash.readers.formats.table import Table, is_list, is_unnamed
from streamhash.readers.listing import find_clip_metadata, find_sidecars, get_file_role, list_files
from streamhash.readers.location import Location, compute_file_digest, wrap_read_errors
from streamhash.readers.names import DECLARED_ID_NAMES, Role, normalize_name
from streamhash.readers.open import find_ingest_table
from streamhash.readers.tables import roles
from streamhash.readers.tables.columns import MergedColumns, select_kept_columns
from streamhash.readers.tables.hashes import HashArray, choose_code_columns, is_hash_column
from streamhash.readers.tables.ids import JoinTarget, TableIds, open_id_files
from streamhash.readers.tables.labels import read_label_columns, read_label_files
from streamhash.readers.tables.parts import PartitionedTable

_logger = logging.getLogger("streamhash")


class TableSource(Source):
    """`inputs` is an in-memory table, or files, directories and globs. `bits` applies to the role "codes"."""

    def __init__(
        self,
        inputs: Sequence[Location] | Table,
        role: Role = "features",
        *,
        queries: bool = False,
        bits: int | None = None,
    ) -> None:
        self._role, self._bits = role, bits
        self._is_file = not isinstance(inputs, Table)
        self._is_multi_file = False
        self._first_name = ""
        self._first_columns: set[str] = set()
        self._dtype: np.dtype = np.dtype(bool)
        self.vector_names: list[str] = []
        self._feature_order: list[int] | None = None  # indices into `vector_names`
        roots = () if isinstance(inputs, Table) else inputs
        if not isinstance(inputs, Table):
            files = [file for location in inputs for file in list_files(location, role)]
            self._is_multi_file, inputs = files != list(inputs[:1]), files
            self._selectors = [file.name for file in files]
        self.table = PartitionedTable(inputs, role, self._inspect_part, queries=queries, roots=roots)
        self.name = self.table.name
        self._set_shape((self.table.row_count, self.dimension), self._dtype)

    def _inspect_part(self, part: Table, selector: str | None) -> list[str]:
        """Choose the vector columns of one part, and check them against those of the first part."""
        if part.is_text and not part.row_count:
            raise InputError(f"{part.name} has no rows of numbers.")
        if len(names := self.vector_names) > 1:
            self._check_scalar_columns(part, selector)
        else:
            choose = choose_code_columns if self._role == "codes" else roles.choose_vector_columns
            names = choose(part, selector)
        self.name = part.name
        with wrap_read_errors(part.name):
            is_hash = self._role == "codes" and is_hash_column(part, names)
            vectors: RowArray = HashArray(part, names[0], self._bits) if is_hash else part.open_vectors(names)
            if vectors.dtype.kind == "V":
                vectors[:0]  # a pickled array raises its own error
        if not self.vector_names:
            self._first_name, self._first_columns = part.name, set(part.schema.names)
            self.vector_names, self._dtype = names, vectors.dtype.newbyteorder("=")
        elif vectors.shape[1:] != (self.dimension,):
            raise InputError(
                f"{part.name} has shape {vectors.shape}, but {self._first_name} has dimension "
                f"{self.dimension}. Keep features of different dimensions in different directories."
            )
        self._set_shape(vectors.shape, vectors.dtype)
        if vectors.dtype != self._dtype:  # bfloat16 has no promotion rules
            self._dtype = np.result_type(
                *(np.float32 if d.kind == "V" else d for d in (self._dtype, vectors.dtype))
            )
        return names

    def _check_scalar_columns(self, part: Table, selector: str | None) -> None:
        """Raise InputError if `part` lacks a feature column of the first part, or has one more."""
        prefixes = {name.rstrip(digits) for name in self.vector_names}  # one, for a numbered series
        mismatched = set(self.vector_names).difference(part.schema.names)
        for name in set(part.schema.names) - self._first_columns if selector is None else ():
            if (
                (len(prefixes) > 1 or name.rstrip(digits) in prefixes)
                and part.is_numeric(name)
                and not is_unnamed(name)
            ):
                mismatched.add(name)
        if mismatched:
            raise InputError(
                f"Column {min(mismatched)!r} is in only one of {self._first_name} and {part.name}. "
                "Give every file the same columns."
            )

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in self.__dict__.items() if name not in ("labels", "columns")}

    @property
    def dtype(self) -> np.dtype:
        return self._dtype

    @property
    def feature_names(self) -> list[str] | None:
        names = self.vector_names
        if len(names) < 2 or len(names) != self.dimension or not self.table.has_header:
            return None
        return names if self._feature_order is None else [names[index] for index in self._feature_order]

    def reorder_features(self, names: list[str]) -> Source:
        indices = {name: index for index, name in enumerate(self.vector_names)}
        source = copy(self)
        source._feature_order = [indices[name] for name in names]
        return source

    def read_raw(self, start: int, stop: int) -> np.ndarray:
        rows = self._read_parts(start, stop)
        return rows if self._feature_order is None else rows.take(self._feature_order, axis=1)

    def _read_parts(self, start: int, stop: int) -> np.ndarray:
        blocks = []
        for index, part, first, end in self.table.iter_parts(start, stop):
            with wrap_read_errors(part.name):
                names = self.table.selected_names[index]
                is_hash = self._role == "codes" and is_hash_column(part, names)
                vectors = HashArray(part, names[0], self._bits) if is_hash else self.table.get_vectors(index)
                blocks.append(np.asarray(vectors[first:end]))
        if len(blocks) == 1:
            return blocks[0]
        return np.concatenate(
            [np.empty((0, self.dimension), self._dtype), *blocks], dtype=self._dtype, casting="unsafe"
        )

    def describe_row(self, row: int) -> str:
        return self.table.describe_row(row)

    def get_change_token(self) -> object:
        locations = self.table.locations
        if self._is_file:
            # An interrupted load is resumed by this value, so it must not change between releases.
            name = self.vector_names[0] if len(self.vector_names) == 1 else None
            token = self._selectors if self._is_multi_file else Location(locations[0].path, name or None)
            return token, compute_file_digest(location.path for location in locations)
        digest = xxh3_64()
        for start, stop in self.split_blocks():
            digest.update(self.read_raw(start, stop).tobytes())
        return digest.hexdigest()

    @cached_property
    def _sidecar(self) -> tuple[PartitionedTable, TableIds | None] | None:
        """The table of the files that accompany the parts, and its ids if those files are lists of ids."""
        paths = [location.path for location in self.table.locations]
        if not self._is_file or not self.row_count:
            return None
        ingest_tables = [find_ingest_table(Location(path)) for path in paths]
        if all(ingest_tables):
            table, ids = PartitionedTable(list(filter(None, ingest_tables)), "columns"), None
        elif metadata_paths := self._is_multi_file and find_clip_metadata(paths):
            table, ids = PartitionedTable(list(map(Location, metadata_paths)), "columns"), None
        elif sidecar_paths := self._is_multi_file and find_sidecars(paths, "ids"):
            ids, table = open_id_files(list(map(Location, sidecar_paths)))
        else:
            return None
        sidecar_counts = zip_longest(
            np.diff(table.offsets), table.locations, np.diff(self.table.offsets), paths
        )
        for count, sidecar, expected, path in sidecar_counts:
            if count != expected:
                name = "An empty sidecar file" if sidecar is None else sidecar.path
                raise InputError(f"{name} has {count or 0:,} entries for the {expected:,} rows of {path}.")
        return table, ids

    def _list_tables(self) -> list[PartitionedTable]:
        return [self.table] if self._sidecar is None else [self.table, self._sidecar[0]]

    @cached_property
    def _id_column(self) -> tuple[PartitionedTable, str] | None:
        if self._sidecar is not None:
            table, ids = self._sidecar
            name = table.selected_names[0][0] if ids is not None else roles.find_id_column(table, [])
            if name is None and table.schema.names == ["caption"] and roles.is_key(table, "caption"):
                name = "caption"  # clip-retrieval's output for text alone
            return None if name is None else (table, name)
        name = roles.find_id_column(self.table, self.vector_names)
        return None if name is None else (self.table, name)

    @property
    def id_name(self) -> str | None:
        return None if self._id_column is None else self._id_column[1]

    @cached_property
    def ids(self) -> IdColumn | None:
        if self._sidecar is not None and self._sidecar[1] is not None:
            return self._sidecar[1]
        if self._id_column is None:
            return None
        table, name = self._id_column
        return TableIds(table, [name] * len(table.locations))

    @property
    def ids_are_guessed(self) -> bool:
        if self._id_column is None:
            return False
        table, name = self._id_column
        is_id_file = table is not self.table and get_file_role(table.locations[0].path) == "ids"
        return not is_id_file and normalize_name(name) not in DECLARED_ID_NAMES

    @cached_property
    def _label_column(self) -> tuple[PartitionedTable, str] | None:
        for table in self._list_tables():
            if (name := roles.find_label_column(table, self.vector_names)) is not None:
                return table, name
        return None

    @property
    def label_name(self) -> str | None:
        return None if self._label_column is None else self._label_column[1]

    @cached_property
    def labels(self) -> Labels | None:
        paths = [location.path for location in self.table.locations]
        if sidecar_paths := self._is_multi_file and find_sidecars(paths, "labels"):
            return concatenate_labels([self._read_label_sidecar(*item) for item in enumerate(sidecar_paths)])
        if self._label_column is None:
            return None
        table, name = self._label_column
        return read_label_columns(table, [name])

    def _read_label_sidecar(self, index: int, path: str) -> Labels:
        start, stop = self.table.offsets[index : index + 2]
        target = JoinTarget(None if self.ids is None else self.ids[start:stop], stop - start)
        labels = read_label_files([Location(path)], target, path)
        if len(labels) != stop - start:
            raise InputError(
                f"{path} has {len(labels):,} labels for the {stop - start:,} rows of "
                f"{self.table.locations[index]}."
            )
        return labels

    @cached_property
    def columns(self) -> Columns | None:
        return self.select_columns(None)

    def select_columns(self, requested: list[str] | None) -> Columns | None:
        """Return the metadata columns in `requested`, or all that can be kept."""
        vector_names = {name for names in self.table.selected_names for name in names}
        inputs, available = [], []
        for table in self._list_tables():
            is_container = isinstance(table.get_part(0), ArrayTable)  # its other matrices are other views
            is_id_list = table is not self.table and not table.has_header
            names = [
                field.name
                for field in table.schema
                if field.name
                and not (field.name in vector_names or is_unnamed(field.name) or is_id_list)
                and not (is_container and is_list(field.type))
                and not (field.name == self.id_name and (not self.ids_are_guessed or not table.has_header))
            ]
            available += names
            names = names if requested is None else [name for name in names if name in requested]
            silent_names = [self.label_name or "", self.id_name or ""] if requested is None else []
            inputs.append(
                select_kept_columns(
                    table, names, is_required=requested is not None, silent_names=silent_names
                )
            )
        for name in set(requested or ()).difference(available):
            raise InputError(
                f"{self.name} has no column {name!r} to keep. "
                f"Its columns are: {roles.describe_names(available)}."
            )
        kept: list[Columns] = [columns for columns in inputs if columns is not None]
        return MergedColumns(kept) if len(kept) > 1 else next(iter(kept), None)

    def report_choices(
        self, passed_ids: IdColumn | None, uses_own_labels: bool, columns: Columns | None
    ) -> None:
        """Log the role of each column, and warn if `passed_ids` displace a column named id."""
        own_ids = self.table.sample_strings("id")[:1] if "id" in self.table.schema.names else []
        if passed_ids is not None and own_ids and own_ids != list(map(str, passed_ids[:1])):
            warnings.warn(f"{self.name}: column 'id' is not kept, because ids were passed.", stacklevel=2)
        choices = {
            self._role: roles.describe_names(self.vector_names),
            "ids": passed_ids is None and self.id_name and self.id_name + " (guessed)" * self.ids_are_guessed,
            "labels": uses_own_labels and self.label_name,
            "columns": columns is not None and roles.describe_names(columns.schema.names),
        }
        if description := "; ".join(f"{role}: {names}" for role, names in choices.items() if names):
            _logger.info("Reading %s (%s)", self.name, description)
