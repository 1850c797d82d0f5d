"""Labels as an Arrow column. Importing this module imports pyarrow.

A class is the UTF-8 text of its name or number. The type is binary because a name taken from a directory
need not be valid Unicode.
"""

import json
from collections.abc import Collection, Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamhash.core.labels import Labels
from streamhash.io.sections import SectionFile
from streamhash.store import schema

LABELS_TYPE = pa.list_(pa.binary())
_MAX_COMPARED_CLASSES = 12  # up to here, comparing with each class is faster than a table lookup


def _encode_classes(classes: Iterable[int | str]) -> pa.Array:
    return pa.array([str(value).encode("utf-8", "surrogatepass") for value in classes], pa.binary())


def convert_to_array(labels: Labels) -> pa.Array:
    """Return an array of LABELS_TYPE. The cost does not depend on the classes that no row has."""
    used_classes, class_indices = np.unique(labels.class_indices, return_inverse=True)
    classes = _encode_classes(labels.classes[index] for index in used_classes.tolist())
    return pa.ListArray.from_arrays(labels.offsets.astype(np.int32), classes.take(class_indices))


def convert_from_array(array: pa.Array, label_type: type) -> Labels:
    """Invert `convert_to_array`. A null is a row without labels."""
    encoded = array.values.dictionary_encode()
    classes = [label_type(name.decode("utf-8", "surrogatepass")) for name in encoded.dictionary.to_pylist()]
    row_indices = np.repeat(np.arange(len(array)), np.diff(_get_offsets(array)))
    return Labels.from_pairs(classes, row_indices, encoded.indices.to_numpy(), len(array))


def _get_offsets(array: pa.ListArray) -> np.ndarray:
    return np.frombuffer(array.buffers()[1], np.int32, len(array) + 1, 4 * array.offset)


def _create_stored_array(offsets: np.ndarray, class_indices: np.ndarray, classes: pa.Array) -> pa.Array:
    entries = pa.DictionaryArray.from_arrays(class_indices, classes, safe=False)
    has_one_class_per_row = len(entries) == len(offsets) - 1 and (np.diff(offsets) == 1).all()
    return entries if has_one_class_per_row else pa.ListArray.from_arrays(offsets, entries)


def encode_labels(array: pa.Array) -> pa.Array:
    """Return the stored form: a list of dictionary entries, or just the entries if each row has one."""
    offsets = _get_offsets(array)
    encoded = array.values[offsets[0] : offsets[-1]].dictionary_encode()
    class_indices = encoded.indices.to_numpy().astype(np.min_scalar_type(len(encoded.dictionary)))
    return _create_stored_array(offsets - offsets[0], class_indices, encoded.dictionary)


def decode_labels(stored: pa.Array) -> pa.Array:
    """Invert `encode_labels`."""
    if pa.types.is_list(stored.type):
        return pa.ListArray.from_arrays(_get_offsets(stored), stored.values.dictionary_decode())
    return pa.ListArray.from_arrays(np.arange(len(stored) + 1, dtype=np.int32), stored.dictionary_decode())


def match_classes(stored: pa.Array, class_names: Collection[str]) -> np.ndarray:
    """Return one bool per row of a stored array: whether it has any of `class_names`."""
    entries = stored.values if pa.types.is_list(stored.type) else stored
    is_requested = pc.is_in(entries.dictionary, _encode_classes(class_names)).to_numpy(zero_copy_only=False)
    class_indices = entries.indices.to_numpy()
    if len(requested := np.flatnonzero(is_requested)) <= _MAX_COMPARED_CLASSES:
        entry_flags = np.zeros(len(entries), bool)
        for class_index in requested.tolist():
            entry_flags |= class_indices == class_index
    else:
        entry_flags = is_requested.take(class_indices)
    if entries is stored:
        return entry_flags
    match_counts = np.cumulative_sum(entry_flags, dtype=np.int32, include_initial=True)
    return np.diff(match_counts[_get_offsets(stored)]) > 0


def read_format_1_labels(file: SectionFile) -> pa.Array:
    """Return the stored form of a format 1 shard's labels."""
    if (stored := file.cache.get(schema.LABEL_CLASSES)) is not None:
        return stored
    classes = _encode_classes(json.loads(bytes(file.read_array(schema.LABEL_CLASSES))))
    class_indices = file.read_array(schema.LABEL_CLASS_INDICES)
    counts: np.ndarray = np.ones(len(class_indices), np.int32)
    if schema.LABEL_ROW_INDICES in file.section_names:
        # The file does not record its row count, so the array is as long as its padded bit planes.
        block_count, _, word_count = file.get_unverified_array(schema.PLANES).shape
        counts = np.bincount(
            file.read_array(schema.LABEL_ROW_INDICES), minlength=64 * block_count * word_count
        )
    offsets = np.cumulative_sum(counts, dtype=np.int32, include_initial=True)
    return file.cache.setdefault(schema.LABEL_CLASSES, _create_stored_array(offsets, class_indices, classes))
