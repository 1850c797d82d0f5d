"""The classes of each row, in CSR form."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from numbers import Real
from typing import TYPE_CHECKING

import numpy as np

from streamhash.errors import InputError

if TYPE_CHECKING:
    from scipy.sparse import csr_array

type ClassName = int | str

_FLAG_VALUES = (-1, 0, 1)


@dataclass(frozen=True)
class Labels:
    """Row i has `classes[c]` for each c in `class_indices[offsets[i] : offsets[i + 1]]`, possibly none."""

    classes: tuple[ClassName, ...]  # sorted; all int or all str
    offsets: np.ndarray  # int64 (row_count + 1,)
    class_indices: np.ndarray  # int32

    @classmethod
    def from_pairs(
        cls, classes: Sequence[ClassName], row_indices: np.ndarray, class_indices: np.ndarray, row_count: int
    ) -> Labels:
        """Give row `row_indices[i]` the class `classes[class_indices[i]]`. Duplicates are merged."""
        ranks = {value: rank for rank, value in enumerate(sorted(set(classes)))}
        class_indices = np.array([ranks[value] for value in classes], np.int32)[class_indices]
        if not (row_indices[1:] > row_indices[:-1]).all():
            pairs = np.unique(row_indices * len(ranks) + class_indices)
            row_indices, class_indices = np.divmod(pairs, len(ranks))
        offsets = _compute_offsets(np.bincount(row_indices, minlength=row_count))
        return cls(tuple(ranks), offsets, class_indices.astype(np.int32))

    @classmethod
    def from_matrix(cls, matrix: np.ndarray, classes: Sequence[ClassName]) -> Labels:
        """Convert a Boolean (rows, classes) matrix. A class that no row has is kept."""
        row_indices, class_indices = np.nonzero(matrix)
        return cls.from_pairs(classes, row_indices, class_indices, len(matrix))

    @classmethod
    def from_array(cls, array: np.ndarray, name: str) -> Labels:
        """Convert one class per row, several per row, or a matrix in which 1 is yes and 0 and -1 are no."""
        if array.ndim > 2:
            raise InputError(
                f"{name} has shape {array.shape}; expected a class, a list or a 0/1 row per row."
            )
        if array.dtype.kind not in "fiub":
            return cls.from_rows(array.tolist(), name)
        column_count = array.shape[1] if array.ndim == 2 else 1
        if column_count > 1 and ((array == 0) | (array == 1) | (array == -1)).all():
            return cls.from_matrix(array > 0, range(column_count))
        values = array.reshape(-1)
        row_indices = np.repeat(np.arange(len(array)), column_count)
        if values.dtype.kind == "f":
            is_labeled = ~np.isnan(values)
            values, row_indices = values[is_labeled], row_indices[is_labeled]
            for index in np.flatnonzero(np.isinf(values) | (values != np.rint(values)))[:1]:
                raise _create_class_error(name, row_indices[index], values[index].item())
        classes, class_indices = np.unique(values, return_inverse=True)
        return cls.from_pairs(list(map(int, classes.tolist())), row_indices, class_indices, len(array))

    @classmethod
    def from_rows(cls, rows: list, name: str, *, maybe_matrix: bool = True) -> Labels:
        """Convert one entry per row: a class, a collection of classes, or None."""
        rows = [row.tolist() if hasattr(row, "tolist") else row for row in rows]
        if maybe_matrix and rows and all(_is_flag_row(row, rows[0]) for row in rows):
            return cls.from_array(np.array(rows), name)
        classes: dict[ClassName, int] = {}
        row_indices, class_indices = [], []
        for row, entry in enumerate(rows):
            for value in entry if isinstance(entry, list | tuple | set | frozenset) else (entry,):
                value = value if type(value) in (str, int) else _convert_class(value, name, row)
                if value is not None and value != "":
                    row_indices.append(row)
                    class_indices.append(classes.setdefault(value, len(classes)))
        if len(examples := {type(value): value for value in classes}) > 1:
            raise InputError(
                f"{name} has both {examples[int]!r} and {examples[str]!r}. "
                "Classes must be all numbers or all names."
            )
        pairs = np.array([row_indices, class_indices], np.int64)
        return cls.from_pairs(list(classes), pairs[0], pairs[1], len(rows))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def slice_rows(self, start: int, stop: int) -> Labels:
        offsets = self.offsets[start : stop + 1]
        return Labels(self.classes, offsets - offsets[0], self.class_indices[offsets[0] : offsets[-1]])

    def take_rows(self, row_indices: np.ndarray) -> Labels:
        counts = self.offsets[1:][row_indices] - self.offsets[:-1][row_indices]
        offsets = _compute_offsets(counts)
        entries = np.repeat(self.offsets[:-1][row_indices] - offsets[:-1], counts) + np.arange(offsets[-1])
        return Labels(self.classes, offsets, self.class_indices[entries])

    def get_row_indices(self) -> np.ndarray:
        """Return the row of each entry of `class_indices`."""
        return np.repeat(np.arange(len(self)), np.diff(self.offsets))

    def rename_classes(self, names: Sequence[ClassName | None]) -> Labels:
        """Replace `classes[i]` with `names[i]`, merging equal names and dropping None."""
        kept = np.flatnonzero([name is not None for name in names])
        is_kept = np.isin(self.class_indices, kept)
        class_indices = np.searchsorted(kept, self.class_indices[is_kept])
        classes = [name for name in names if name is not None]
        return Labels.from_pairs(classes, self.get_row_indices()[is_kept], class_indices, len(self))

    def to_csr(self) -> csr_array:
        """Return the 0/1 float32 matrix of shape (rows, classes)."""
        from scipy.sparse import csr_array

        ones = np.ones(len(self.class_indices), np.float32)
        return csr_array((ones, self.class_indices, self.offsets), shape=(len(self), len(self.classes)))

    def to_lists(self) -> list[list[ClassName]]:
        """Return the classes of each row."""
        entries = [self.classes[index] for index in self.class_indices.tolist()]
        return [entries[start:stop] for start, stop in pairwise(self.offsets.tolist())]


def concatenate_labels(parts: Sequence[Labels]) -> Labels:
    """Concatenate the rows of `parts`. If any part has string classes, integer classes become strings."""
    if len(parts) == 1:
        return parts[0]
    classes = [value for part in parts for value in part.classes]
    if len(set(map(type, classes))) > 1:
        classes = [str(value) for value in classes]
    row_offsets = _compute_offsets([len(part) for part in parts])
    class_offsets = _compute_offsets([len(part.classes) for part in parts])
    row_indices = np.concatenate([part.get_row_indices() + row_offsets[i] for i, part in enumerate(parts)])
    class_indices = np.concatenate([part.class_indices + class_offsets[i] for i, part in enumerate(parts)])
    return Labels.from_pairs(classes, row_indices, class_indices, int(row_offsets[-1]))


def _compute_offsets(counts: Sequence[int] | np.ndarray) -> np.ndarray:
    return np.cumulative_sum(np.asarray(counts, np.int64), include_initial=True)


def _is_flag_row(row: object, first_row: Sequence[object]) -> bool:
    if not isinstance(row, list | tuple) or not 1 < len(row) == len(first_row):
        return False
    return all(isinstance(value, Real | np.bool_) and value in _FLAG_VALUES for value in row)


def _convert_class(value: object, name: str, row: int) -> ClassName | None:
    if getattr(value, "ndim", None) == 0:  # a NumPy scalar or a 0-d tensor
        value = value.item()  # type: ignore[attr-defined]
    if isinstance(value, str | bytes):
        return str(os.fsdecode(value))
    if value is None or type(value).__name__ == "NAType" or (isinstance(value, Real) and value != value):
        return None
    if isinstance(value, Real) and float(value).is_integer():
        return int(value)  # type: ignore[call-overload]
    raise _create_class_error(name, row, value)


def _create_class_error(name: str, row: int, value: object) -> InputError:
    return InputError(f"{name}, row {row}: {value!r:.80} is not a class. Use integers, names or 0/1 columns.")
