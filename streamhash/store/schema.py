"""The on-disk schema of an index: every stored string, and a manifest decoder for each format version.

Stored strings never derive from Python identifiers, so no rename can change the format. Those of the
container are in io/sections.py, of models in models/schema.py, and of segments in inverted_lists.py.
"""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from xxhash import xxh3_64_hexdigest

from streamhash.core.metric import Metric
from streamhash.io.sections import JsonObject, create_damage_error, validate_version

FORMAT_VERSION = 2

# File names are KIND-<16 hexadecimal digits>.streamhash.
MANIFEST_NAME = "manifest.json"
DATA_FILE_SUFFIX = ".streamhash"
MODEL_FILE = "model"
SHARD_FILE = "shard"
FEATURES_FILE = "features"
LIVE_BITMAP_FILE = "live"
UPDATE_FILE = "update"
ID_INDEX_FILE = "directory"
SEGMENT_FILE = "lists"
SAMPLE_QUERIES_FILE = "queries"
QUANTIZER_FILE = "quantizer"

# Sections
PLANES = "planes"
VECTORS = "vectors"
FEATURES = "features"
IDS = "ids"
ID_OFFSETS = "id_starts"
ID_RUN_OFFSETS = "id_runs"
ID_KEYS = "id_keys"
LIVE_BITMAP = "live"
SAMPLE_QUERIES = "queries"
CODEBOOK = "codebook"
COLUMN_PREFIX = "column:"
UPDATED_ROWS_PREFIX = "rows:"
LABELS_COLUMN = "labels"
COLUMN_FIELD = "values"  # the only field of a column's Arrow IPC stream

# Sections of format 1 shards only
VECTOR_SCALES = "scales"
LABEL_CLASSES = "classes"
LABEL_CLASS_INDICES = "labels"
LABEL_ROW_INDICES = "label_rows"

# Footer keys
META_ID_RANGE = "id_range"
META_BUFFERED_BYTES = "held"
META_VECTOR_DTYPE = "vector_dtype"
META_COLUMN_NAMES = "columns"
META_SHARD_NAMES = "shards"
META_DIMENSION = "dimension"
META_FIRST_ACTIVE_CENTROID = "first_active_centroid"
META_TRAINED_ROW_COUNT = "trained_rows"
META_TRAINING_ERROR = "training_error"

# Vector encodings other than the name of a NumPy dtype
SCALED_INT16 = "scaled_int16"  # format 1: origin + scale * int16
QUANTIZED = "quantized"

# Keys of `user_metadata` that streamhash writes itself
PENDING_JOBS_KEY = "unfinished"
LAST_ADD_KEY = "last_add"
ATTACHED_FILES_KEY = "attached"  # `verify` checks the files listed here
PHOTOS_KEY = "photos"  # its value is defined in photos/catalog.py
FEATURE_NAMES_KEY = "streamhash.feature_names"  # view name -> the column name of each dimension

ID_TYPE_NAMES: dict[type | None, str | None] = {int: "integer", str: "string", None: None}
LABEL_TYPE_NAMES: dict[type | None, str | None] = {int: "number", str: "name", None: None}

_HEADER_PATTERN = re.compile(rb'\{\s*"format":\s*"streamhash",\s*"version":\s*(\d{1,9})')


class RecallCeiling(NamedTuple):
    """The recall that an exhaustive search of quantized vectors reaches. Stored as a JSON array."""

    k_values: list[int]
    recalls: list[float]
    row_count: int  # when it was measured
    rows_added: int


@dataclass(eq=False, repr=False, kw_only=True)
class IndexState:
    """What a manifest holds besides file references."""

    format_version: int = FORMAT_VERSION
    generation: int = 0  # the number of commits
    bits: int  # 0 in an index without codes
    dimension: int = 0  # 0 in an index of precomputed codes
    metric: Metric | None = None
    has_vectors: bool = False
    has_features: bool = False  # whether the input rows can be read; with MESH they are not the vectors
    vector_dtype: str | None = None  # represents every added row exactly
    vector_bits: int | None = None
    id_type: type | None = None  # int or str, from the first row on
    label_type: type | None = None
    column_types: dict[str, str] = field(default_factory=dict)
    next_id: int = 0
    rows_added: int = 0  # over the index's lifetime; the difference between two commits measures churn
    stored_checkpoint: Any = None
    user_metadata: JsonObject = field(default_factory=dict)
    calibration: JsonObject = field(default_factory=dict)
    recall_ceiling: RecallCeiling | None = None


class FileReference(NamedTuple):
    """Stored as a JSON array, in this order."""

    name: str
    digest: str
    size: int


class ShardEntry(NamedTuple):
    file: FileReference
    row_count: int
    live_row_count: int
    live_bitmap: FileReference | None
    updates: list[FileReference]
    features: FileReference | None


class Manifest(NamedTuple):
    state: IndexState
    model: FileReference | None
    shards: list[ShardEntry]
    id_indexes: list[FileReference]
    segments: list[FileReference]
    sample_queries: FileReference | None
    quantizer: FileReference | None
    obsolete_files: list[FileReference]  # format 1 search structures, which the next commit drops


def encode_manifest(manifest: Manifest) -> bytes:
    """Return a JSON document in the current format. Its first line has a checksum of the rest."""
    state = manifest.state
    record = {
        "generation": state.generation,
        "bits": state.bits,
        "dimension": state.dimension,
        "metric": state.metric,
        "has_vectors": state.has_vectors,
        "has_features": state.has_features,
        "vector_dtype": state.vector_dtype,
        "vector_bits": state.vector_bits,
        "id_kind": ID_TYPE_NAMES[state.id_type],
        "label_kind": LABEL_TYPE_NAMES[state.label_type],
        "columns": state.column_types,
        "next_id": state.next_id,
        "rows_added": state.rows_added,
        "stored_checkpoint": state.stored_checkpoint,
        "settings": state.user_metadata,
        "calibration": state.calibration,
        "recall_ceiling": state.recall_ceiling,
        "model": manifest.model,
        "shards": [
            [
                shard.file,
                shard.row_count,
                shard.live_row_count,
                shard.live_bitmap,
                shard.updates,
                shard.features,
            ]
            for shard in manifest.shards
        ],
        "directories": manifest.id_indexes,
        "segments": manifest.segments,
        "sample_queries": manifest.sample_queries,
        "quantizer": manifest.quantizer,
    }
    body = json.dumps(record, separators=(",", ":")).encode()[1:] + b"\n"
    return _encode_header(FORMAT_VERSION, body) + b"\n" + body


def decode_manifest(path: Path, data: bytes) -> Manifest:
    """Verify and decode a manifest of any supported version. `path` is for error messages."""
    header, _, body = data.partition(b"\n")
    if (match := _HEADER_PATTERN.match(data)) is None:
        raise create_damage_error(path, f"its header is invalid: {header[:80]!r}")
    version = int(match[1])
    validate_version(path, version, FORMAT_VERSION)
    if version not in _DECODERS or header != _encode_header(version, body):
        raise create_damage_error(path, "it fails its checksum")
    return _DECODERS[version](json.loads(b"{" + body))


def _encode_header(version: int, body: bytes) -> bytes:
    # From version 2 on, the checksum also covers the version.
    checksum = xxh3_64_hexdigest(body, seed=0 if version == 1 else version)
    return f'{{"format": "streamhash", "version": {version}, "checksum": "{checksum}",'.encode()


def _decode_reference(entry: list[Any] | None) -> FileReference | None:
    return None if entry is None else FileReference(*entry)


def _decode_references(entries: list[Any]) -> list[FileReference]:
    return [FileReference(*entry) for entry in entries if entry is not None]


def _decode_type(type_names: dict[type | None, str | None], stored_name: str | None) -> type | None:
    return next(value_type for value_type, name in type_names.items() if name == stored_name)


def _decode_common_state(record: JsonObject, **version_fields: Any) -> IndexState:
    return IndexState(
        generation=record["generation"],
        bits=record["bits"],
        has_vectors=record["has_vectors"],
        id_type=_decode_type(ID_TYPE_NAMES, record["id_kind"]),
        label_type=_decode_type(LABEL_TYPE_NAMES, record["label_kind"]),
        next_id=record["next_id"],
        rows_added=record["rows_added"],
        stored_checkpoint=record["stored_checkpoint"],
        user_metadata=record["settings"],
        **version_fields,
    )


def _decode_format_1(record: JsonObject) -> Manifest:
    """Format 1 leaves `dimension`, `metric` and `has_features` to the model."""
    has_rows = record["has_vectors"] and record["shards"]
    return Manifest(
        state=_decode_common_state(record, format_version=1, vector_dtype="float32" if has_rows else None),
        model=_decode_reference(record["model"]),
        shards=[
            ShardEntry(FileReference(*file), row_count, live_row_count, _decode_reference(live), [], None)
            for file, row_count, live_row_count, live, _ in record["shards"]
        ],
        id_indexes=_decode_references(record["directories"]),
        segments=[],
        sample_queries=None,
        quantizer=None,
        obsolete_files=_decode_references([record["partition"], *(lists for *_, lists in record["shards"])]),
    )


def _decode_format_2(record: JsonObject) -> Manifest:
    return Manifest(
        state=_decode_common_state(
            record,
            format_version=2,
            dimension=record["dimension"],
            metric=record["metric"] and Metric(record["metric"]),
            has_features=record["has_features"],
            vector_dtype=record["vector_dtype"],
            vector_bits=record["vector_bits"],
            column_types=record["columns"],
            calibration=record["calibration"],
            recall_ceiling=record.get("recall_ceiling") and RecallCeiling(*record["recall_ceiling"]),
        ),
        model=_decode_reference(record["model"]),
        shards=[
            ShardEntry(
                FileReference(*file),
                row_count,
                live_row_count,
                _decode_reference(live),
                _decode_references(updates),
                _decode_reference(features),
            )
            for file, row_count, live_row_count, live, updates, features in record["shards"]
        ],
        id_indexes=_decode_references(record["directories"]),
        segments=_decode_references(record["segments"]),
        sample_queries=_decode_reference(record["sample_queries"]),
        quantizer=_decode_reference(record["quantizer"]),
        obsolete_files=[],
    )


_DECODERS: dict[int, Callable[[JsonObject], Manifest]] = {1: _decode_format_1, 2: _decode_format_2}
