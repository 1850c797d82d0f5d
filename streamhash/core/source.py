"""Source: a matrix of feature rows that can be read repeatedly, in blocks."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING, Protocol

import numpy as np
from xxhash import xxh3_64

from streamhash.errors import InputError
from streamhash.limits import MAX_DIMENSION, MAX_ROWS, MAX_VECTOR_NORM
from streamhash.runtime.executor import map_blocks_locally
from streamhash.runtime.memory import get_block_row_count, split_range

if TYPE_CHECKING:
    from streamhash.core.columns import Columns
    from streamhash.core.ids import IdColumn
    from streamhash.core.labels import Labels

DEFAULT_VIEW = "features"  # the name of a view that the caller did not name
_FLOAT32 = np.dtype(np.float32)
_CACHE_BLOCK_SIZE = 1 << 16  # values that fit in the L2 cache
_MAX_SQUARED_NORM = MAX_VECTOR_NORM**2


class RowArray(Protocol):
    """An array, possibly on disk, whose row slices convert to NumPy arrays."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype: ...

    def __getitem__(self, rows: slice, /) -> np.ndarray: ...


class Source(ABC):
    """Thread-safe. A source that reads files pickles as their paths, never as their rows."""

    name: str  # identifies the input in error messages
    row_count: int
    dimension: int

    @abstractmethod
    def read_raw(self, start: int, stop: int) -> np.ndarray:
        """Return rows [start, stop), unvalidated, in any numeric dtype and memory order."""

    @property
    def dtype(self) -> np.dtype:
        """A native-endian dtype that represents every value of the input."""
        return self.read_raw(0, min(1, self.row_count)).dtype.newbyteorder("=")

    @property
    def stored_dtype(self) -> np.dtype:
        """The dtype in which an index keeps these rows: their own up to 16 bits, otherwise float32."""
        dtype = self.dtype
        if dtype.kind == "b":
            return np.dtype(np.uint8)
        return dtype if dtype.itemsize <= 2 else _FLOAT32

    @property
    def feature_names(self) -> list[str] | None:
        """The name of each dimension, if the features are named scalar columns of a table."""
        return None

    def reorder_features(self, names: list[str]) -> Source:
        """Return a copy whose dimensions follow `names`, a permutation of `feature_names`."""
        raise NotImplementedError(f"{self.name} has no feature names.")

    @property
    def ids(self) -> IdColumn | None:
        """The ids that the input contains."""
        return None

    @property
    def ids_are_guessed(self) -> bool:
        """Whether `ids` comes from a column, such as `filename`, that is not declared to be the id."""
        return False

    @property
    def labels(self) -> Labels | None:
        """The labels that the input contains."""
        return None

    @property
    def columns(self) -> Columns | None:
        """The input's other columns."""
        return None

    @property
    def fingerprint(self) -> str:
        """A cheap digest by which a later run recognizes the same input."""
        digest = xxh3_64(repr((self.row_count, self.dimension, self.get_change_token())).encode())
        for row in (0, self.row_count - 1) if self.row_count else ():
            digest.update(self.read_raw(row, row + 1).tobytes())
        return digest.hexdigest()

    def get_change_token(self) -> object:
        """Return a value whose repr changes when the rows do, such as file sizes and mtimes."""
        return None

    def describe_row(self, row: int) -> str:
        """Return the location of `row`, for error messages."""
        return f"{self.name}, row {row}"

    def read(self, start: int, stop: int) -> np.ndarray:
        """Return rows [start, stop) as finite, C-contiguous float32. The result may alias the input."""
        return self._validate_rows(self.read_raw(start, stop), range(start, stop))

    def read_stored(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """Return validated rows [start, stop) in `stored_dtype` and in float32, both C-contiguous."""
        raw_rows = self.read_raw(start, stop)
        vectors = self._validate_rows(raw_rows, range(start, stop))
        dtype = self.stored_dtype
        return (vectors if dtype == _FLOAT32 else np.require(raw_rows, dtype, ["C", "A"])), vectors

    def split_blocks(self) -> list[tuple[int, int]]:
        """Return consecutive (start, stop) ranges that depend only on the shape."""
        return split_range(self.row_count, get_block_row_count(self.dimension))

    def slice_rows(self, start: int, stop: int) -> Source:
        """Return a lazy view of rows [start, stop), without ids, labels or columns."""
        return _SourceSlice(self, start, stop)

    def take_rows(self, row_indices: np.ndarray) -> np.ndarray:
        """Return the rows at ascending `row_indices`, as `read` would."""
        vectors = np.empty((len(row_indices), self.dimension), np.float32)
        block_offsets = [start for start, _ in self.split_blocks()] + [self.row_count]
        ranges = list(pairwise(np.unique(np.searchsorted(row_indices, block_offsets)).tolist()))
        for _ in map_blocks_locally(
            partial(self._gather_rows, row_indices, vectors), ranges, label="Sampling"
        ):
            pass
        return vectors

    def sample_rows(self, count: int, seed: int) -> np.ndarray:
        """Return up to `count` uniformly sampled rows, in input order."""
        row_indices = np.random.default_rng(seed).choice(self.row_count, min(count, self.row_count), False)
        return self.take_rows(np.sort(row_indices))

    def _gather_rows(self, row_indices: np.ndarray, output: np.ndarray, bounds: tuple[int, int]) -> None:
        selected = row_indices[slice(*bounds)]
        raw_rows = self.read_raw(int(selected[0]), int(selected[-1]) + 1)[selected - selected[0]]
        output[slice(*bounds)] = self._validate_rows(raw_rows, selected)

    def _validate_rows(self, raw_rows: np.ndarray, row_indices: Sequence[int] | np.ndarray) -> np.ndarray:
        vectors = convert_to_float32(raw_rows)
        # One dot product validates the block: NaN, infinity and overflow all fail the comparison.
        if not np.vdot(vectors, vectors) <= _MAX_SQUARED_NORM:
            with np.errstate(all="ignore"):
                is_valid = np.einsum("ij,ij->i", vectors, vectors) <= _MAX_SQUARED_NORM
            for index in np.flatnonzero(~is_valid)[:1]:
                location = self.describe_row(int(row_indices[index]))
                raise InputError(f"{location}: {_describe_invalid_row(raw_rows[index])}")
        return vectors

    def _set_shape(self, shape: tuple[int, ...], dtype: np.dtype) -> None:
        """Validate the input's shape and dtype, and set `row_count` and `dimension`."""
        if not is_real_dtype(dtype):
            content = {"c": "complex numbers", "U": "text", "S": "text", "T": "text"}.get(dtype.kind)
            raise InputError(f"{self.name} contains {content or f'dtype {dtype}'}; expected real numbers.")
        if len(shape) != 2:
            remedy = " Flatten each item with array.reshape(len(array), -1)." if len(shape) > 2 else ""
            raise InputError(f"{self.name} has shape {shape}; expected (rows, dimension).{remedy}")
        self.row_count, self.dimension = shape
        if not self.dimension:
            raise InputError(
                f"{self.name} is empty. Pass rows of numbers, or an array of shape (0, dimension)."
            )
        if self.dimension > MAX_DIMENSION or self.row_count > MAX_ROWS:
            raise InputError(
                f"{self.name} has {self.row_count:,} rows of dimension {self.dimension:,}; the limits are "
                f"{MAX_ROWS:,} rows and dimension {MAX_DIMENSION:,}. Pass one row per item."
            )


class ArraySource(Source):
    """The rows of a NumPy array or another RowArray."""

    def __init__(self, array: RowArray, name: str) -> None:
        self._array = array
        self.name = name
        self._set_shape(array.shape, array.dtype)

    @property
    def dtype(self) -> np.dtype:
        dtype = self._array.dtype
        return dtype if dtype.isnative else dtype.newbyteorder("=")

    def read_raw(self, start: int, stop: int) -> np.ndarray:
        return np.asarray(self._array[start:stop])

    def take_rows(self, row_indices: np.ndarray) -> np.ndarray:
        if isinstance(self._array, np.ndarray) and self._array.dtype is _FLOAT32:
            return self._validate_rows(np.asarray(self._array[row_indices]), row_indices)
        return super().take_rows(row_indices)

    def get_change_token(self) -> object:
        if hasattr(self._array, "get_change_token"):
            return self._array.get_change_token()
        digest = xxh3_64()
        for start, stop in self.split_blocks():
            digest.update(np.ascontiguousarray(self.read_raw(start, stop)).view(np.uint8).data)
        return digest.hexdigest()


class _SourceSlice(Source):
    def __init__(self, parent: Source, start: int, stop: int) -> None:
        self._parent = parent
        self._start = start
        self.name, self.row_count, self.dimension = parent.name, stop - start, parent.dimension

    @property
    def dtype(self) -> np.dtype:
        return self._parent.dtype

    @property
    def feature_names(self) -> list[str] | None:
        return self._parent.feature_names

    def reorder_features(self, names: list[str]) -> Source:
        return self._parent.reorder_features(names).slice_rows(self._start, self._start + self.row_count)

    def read_raw(self, start: int, stop: int) -> np.ndarray:
        return self._parent.read_raw(self._start + start, self._start + stop)

    def get_change_token(self) -> object:
        return self._parent.get_change_token(), self._start

    def describe_row(self, row: int) -> str:
        return self._parent.describe_row(self._start + row)


def collect_feature_names(views: Mapping[str, Source]) -> dict[str, list[str]]:
    """Return the feature names of each view that has them."""
    return {view: names for view, source in views.items() if (names := source.feature_names)}


def get_bfloat16() -> np.dtype:
    """Return the bfloat16 dtype. Importing ml_dtypes also registers its name with NumPy."""
    import ml_dtypes

    return np.dtype(ml_dtypes.bfloat16)


def is_bfloat16(dtype: np.dtype) -> bool:
    return dtype.type.__name__ == "bfloat16"


def is_real_dtype(dtype: np.dtype) -> bool:
    return dtype.kind in "fiub" or is_bfloat16(dtype)


def convert_to_float32(rows: np.ndarray) -> np.ndarray:
    """Return a 2-D array as aligned, C-contiguous float32, copying only if necessary."""
    if rows.dtype is _FLOAT32 or rows.dtype.kind != "f":
        vectors = np.ascontiguousarray(rows, _FLOAT32)
    elif rows.dtype == np.float16 and rows.size >= _CACHE_BLOCK_SIZE:
        vectors = _widen_float16(rows)
    else:
        with np.errstate(over="ignore", invalid="ignore"):  # overflow gives infinity, which callers reject
            vectors = np.ascontiguousarray(rows, _FLOAT32)
    return vectors if vectors.flags.aligned else vectors.copy()


def _widen_float16(rows: np.ndarray) -> np.ndarray:
    """Convert float16 to float32 with integer shifts, three times as fast as NumPy's cast."""
    vectors = np.empty(rows.shape, np.float32)
    for start, stop in split_range(len(rows), max(1, _CACHE_BLOCK_SIZE // rows.shape[1])):
        block = vectors[start:stop]
        bits = block.view(np.int32)
        np.copyto(bits, rows[start:stop].view(np.int16))
        bits <<= 13
        bits &= ~0x70000000  # clear the sign extension
        block *= np.float32(2.0**112)  # the difference between the two exponent biases
        if block.max() >= 2**16 or block.min() <= -(2**16):  # infinity or NaN in the input
            block[...] = rows[start:stop]
    return vectors


def _describe_invalid_row(row: np.ndarray) -> str:
    for column in np.flatnonzero(~np.isfinite(row))[:1]:
        return f"NaN or infinity in column {column}. Fix or remove that row."
    return (
        f"values as large as {float(np.abs(row).max()):.3g} overflow float32 when squared. "
        f"Scale the features so that no row has a norm above {MAX_VECTOR_NORM:g}."
    )
