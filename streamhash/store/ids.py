"""The encoding of a shard's ids, and reading them by row address.

Strings are null-terminated UTF-8. Ascending integers are run-length encoded, so automatic ids take no
space. All other ids also have sorted hash keys, by which they are looked up.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self, cast

import numpy as np

# Numba imports this at the first kernel call, and a fork during that import would leave the child waiting
# for its lock. Every index imports this module first.
import numpy.ma

from streamhash.io.sections import JsonObject, SectionFile
from streamhash.kernels.ids import (
    PAYLOAD_BITS,
    PAYLOAD_MASK,
    concatenate_strings,
    gather_integer_ids,
    hash_ids,
    locate_strings,
)
from streamhash.store import schema


@dataclass(frozen=True)
class StringArray:
    """String i is `data[offsets[i] : offsets[i + 1] - 1]`."""

    offsets: np.ndarray  # int64 (row_count + 1,), from 0
    data: np.ndarray  # uint8

    @classmethod
    def from_strings(cls, strings: list[str]) -> Self:
        data = np.frombuffer("\0".join([*strings, ""]).encode("utf-8", "surrogatepass"), np.uint8)
        offsets = np.zeros(len(strings) + 1, np.int64)
        (terminators,) = (data == 0).nonzero()
        if len(terminators) == len(strings):
            offsets[1:] = terminators + 1
        else:  # some strings contain a null character
            offsets[1:] = np.cumsum([len(string.encode("utf-8", "surrogatepass")) + 1 for string in strings])
        return cls(offsets, data)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, rows: slice) -> StringArray:
        offsets = self.offsets[rows.start : rows.stop + 1]
        return StringArray(offsets - offsets[0], self.data[offsets[0] : offsets[-1]])

    @property
    def nbytes(self) -> int:
        return self.offsets.nbytes + self.data.nbytes

    def decode_rows(self, row_indices: np.ndarray) -> list[str]:
        data = self.data.data
        ranges = zip(self.offsets[row_indices].tolist(), self.offsets[row_indices + 1].tolist(), strict=True)
        return [str(data[start : stop - 1], "utf-8", "surrogatepass") for start, stop in ranges]


type PackedIds = np.ndarray | StringArray  # integers are int64


def pack_ids(ids: np.ndarray) -> PackedIds:
    """Convert a slice of an IdColumn. The result never aliases it."""
    return StringArray.from_strings(ids.tolist()) if ids.dtype == object else ids.copy()


def concatenate_ids(parts: Sequence[PackedIds]) -> PackedIds:
    if not isinstance(parts[0], StringArray):
        return np.concatenate(cast(Sequence[np.ndarray], parts))
    arrays = cast(Sequence[StringArray], parts)
    lengths = np.concatenate([[0], *(np.diff(array.offsets) for array in arrays)])
    return StringArray(np.cumsum(lengths), np.concatenate([array.data for array in arrays]))


def get_id_type(ids: PackedIds) -> type:
    return str if isinstance(ids, StringArray) else int


def compute_sorted_keys(ids: PackedIds) -> np.ndarray:
    """Return the ascending keys of `ids`, with the row index as the payload."""
    if not isinstance(ids, StringArray):
        ids = StringArray(np.arange(0, 8 * len(ids) + 1, 8), np.ascontiguousarray(ids).view(np.uint8))
    keys = np.empty(len(ids), np.int64)
    hash_ids(ids.data, ids.offsets, keys)
    keys.sort()
    return keys


class EncodedIds(NamedTuple):
    sections: dict[str, np.ndarray]
    meta: JsonObject
    superseded_rows: np.ndarray  # those whose id a later row repeats


def encode_ids(ids: PackedIds) -> EncodedIds:
    meta = {}
    if isinstance(ids, StringArray):
        sections = {schema.ID_OFFSETS: ids.offsets.astype(np.uint32), schema.IDS: ids.data}
    else:
        sections = {schema.IDS: ids}
        meta[schema.META_ID_RANGE] = [int(ids.min()), int(ids.max())]
        if (ids[1:] > ids[:-1]).all():
            run_offsets = np.append(0, np.flatnonzero(ids[1:] != ids[:-1] + 1) + 1)
            if 3 * len(run_offsets) <= 2 * len(ids):
                sections = {
                    schema.ID_RUN_OFFSETS: run_offsets.astype(np.uint32),
                    schema.IDS: ids[run_offsets],
                }
            return EncodedIds(sections, meta, np.empty(0, np.int64))
    keys = compute_sorted_keys(ids)
    superseded = _find_superseded_keys(ids, keys)
    sections[schema.ID_KEYS] = np.delete(keys, superseded) if len(superseded) else keys
    return EncodedIds(sections, meta, keys[superseded] & PAYLOAD_MASK)


def _find_superseded_keys(ids: PackedIds, keys: np.ndarray) -> np.ndarray:
    """Return the indices in `keys` of all but the last row with each id."""
    has_equal_hash = (keys[1:] ^ keys[:-1]) >> PAYLOAD_BITS == 0
    if not has_equal_hash.any():
        return np.empty(0, np.int64)
    key_indices = np.flatnonzero(np.append(has_equal_hash, False) | np.append(False, has_equal_hash))
    row_indices = keys[key_indices] & PAYLOAD_MASK
    values = ids.decode_rows(row_indices) if isinstance(ids, StringArray) else ids[row_indices].tolist()
    last_occurrences = {value: index for index, value in enumerate(values)}
    return np.delete(key_indices, list(last_occurrences.values()))


def create_descriptor(file: SectionFile, values_section: str, offsets_section: str = "") -> list[int]:
    """Return the addresses by which the id kernels read one or two sections of `file`."""
    has_offsets = offsets_section in file.section_names
    return [
        file.address,
        file.page_states.ctypes.data,
        file.address + file.get_offset(offsets_section) if has_offsets else 0,
        file.address + file.get_offset(values_section),
        len(file.get_unverified_array(values_section)),
    ]


class IdReader:
    """Reads ids from consecutive shard files by row address, verifying only the pages that hold them."""

    def __init__(self, files: Sequence[SectionFile], shard_offsets: np.ndarray) -> None:
        self._files = files
        self._shard_offsets = shard_offsets
        self._has_strings = schema.ID_OFFSETS in files[0].section_names
        offsets_section = schema.ID_OFFSETS if self._has_strings else schema.ID_RUN_OFFSETS
        descriptors = [create_descriptor(file, schema.IDS, offsets_section) for file in files]
        self._descriptors = np.array(descriptors, np.int64)
        shifts = set(map(_compute_id_shift, files, shard_offsets[:-1].tolist(), strict=True))
        self.id_shift = shifts.pop() if len(shifts) == 1 else None  # id - row address, if that is constant

    def read_ids(self, row_addresses: np.ndarray) -> np.ndarray:
        """Return int64, or objects of str, for `row_addresses` int64 (n,)."""
        if not self._has_strings:
            return self._read_integers(row_addresses)
        locations = self._locate_strings(row_addresses)
        data = concatenate_strings(locations)
        count = len(row_addresses)
        strings = str(data.data, "utf-8", "surrogatepass").split("\0")[:-1]
        if len(strings) != count:  # some strings contain a null character
            strings = StringArray(locations[count:], data).decode_rows(np.arange(count))
        return np.fromiter(strings, object, count)

    def read_packed_ids(self, row_addresses: np.ndarray) -> PackedIds:
        if not self._has_strings:
            return self._read_integers(row_addresses)
        locations = self._locate_strings(row_addresses)
        return StringArray(locations[len(row_addresses) :].copy(), concatenate_strings(locations))

    def _read_integers(self, row_addresses: np.ndarray) -> np.ndarray:
        if self.id_shift is not None:
            return row_addresses + self.id_shift
        ids = np.empty(len(row_addresses), np.int64)
        if status := gather_integer_ids(row_addresses, self._shard_offsets, self._descriptors, ids):
            self._handle_status(row_addresses, status)
        return ids

    def _locate_strings(self, row_addresses: np.ndarray) -> np.ndarray:
        locations = np.empty(2 * len(row_addresses) + 1, np.int64)
        if status := locate_strings(row_addresses, self._shard_offsets, self._descriptors, locations):
            self._handle_status(row_addresses, status)
        return locations

    def _handle_status(self, row_addresses: np.ndarray, status: int) -> None:
        if status < 0:
            raise IndexError("a row address is outside the snapshot")
        for shard_index in set(np.searchsorted(self._shard_offsets, row_addresses, "right").tolist()):
            self._files[shard_index - 1].verify_pending_pages()


def _compute_id_shift(file: SectionFile, shard_offset: int) -> int | None:
    """Return id - row address if the shard's ids are consecutive, and otherwise None."""
    if schema.META_ID_RANGE not in file.meta or len(file.get_unverified_array(schema.IDS)) > 1:
        return None
    shift = file.meta[schema.META_ID_RANGE][0] - shard_offset
    return shift if shift >= -(2**63) else None
