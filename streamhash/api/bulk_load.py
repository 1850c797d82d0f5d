"""Adds a whole input in committed steps, so that the same call resumes after an interruption."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Self

import numpy as np
from xxhash import xxh3_128

from streamhash.api.arguments import JsonValue
from streamhash.api.index import Index
from streamhash.api.writer import Writer
from streamhash.core.metadata import RowMetadata
from streamhash.core.source import Source
from streamhash.errors import InputError
from streamhash.indexing.shard_writer import SHARD_ROWS
from streamhash.runtime.executor import count_task_slots, map_blocks
from streamhash.runtime.memory import split_range
from streamhash.runtime.progress import track_progress
from streamhash.store.ids import StringArray, pack_ids
from streamhash.store.schema import PENDING_JOBS_KEY

_ID_BATCH_ROWS = 1 << 16  # the stored job key depends on it, so it must not change


@dataclass(frozen=True)
class BulkLoad:
    """Features by view, or packed codes, with their ids, labels and columns."""

    content: dict[str, Source] | np.ndarray
    metadata: RowMetadata

    @property
    def row_count(self) -> int:
        content = self.content
        return next(iter(content.values())).row_count if isinstance(content, dict) else len(content)

    @cached_property
    def fingerprint(self) -> str:
        """A digest of everything but the columns, as format 1 stored it. It reads and validates every id."""
        digest = xxh3_128()
        if isinstance(self.content, dict):
            digest.update(
                json.dumps({view: source.fingerprint for view, source in self.content.items()}).encode()
            )
        else:
            digest.update(self.content.reshape(-1).data)
        ids, labels = self.metadata.ids, self.metadata.labels
        if ids is not None:
            for start, stop in split_range(self.row_count, _ID_BATCH_ROWS):
                packed = pack_ids(ids[start:stop])
                for array in (packed.offsets, packed.data) if isinstance(packed, StringArray) else (packed,):
                    digest.update(array.tobytes())
        if labels is not None:
            digest.update(json.dumps(labels.classes).encode())
            digest.update(labels.offsets.tobytes() + labels.class_indices.tobytes())
        return digest.hexdigest()

    @cached_property
    def column_fingerprint(self) -> str:
        """A digest of the columns. It reads and validates every value."""
        return "none" if self.metadata.columns is None else self.metadata.columns.fingerprint

    def drop_columns(self) -> Self:
        return replace(self, metadata=replace(self.metadata, columns=None))

    def validate_features(self) -> None:
        """Read all features, so that an invalid row is found before any row is committed."""
        for source in self.content.values() if isinstance(self.content, dict) else ():
            for _ in map_blocks(partial(_validate_range, source), source.split_blocks(), label="Checking"):
                pass

    def validate_guessed_ids(self, index: Index) -> None:
        """Refuse guessed ids that `index` has. The writer would too, but only at the step that has them."""
        ids = self.metadata.ids
        if ids is None or not self.metadata.ids_are_guessed:
            return
        for start, stop in split_range(self.row_count, _ID_BATCH_ROWS):
            batch = ids[start:stop]
            if existing_ids := batch[index.contains(batch)].tolist():
                raise InputError(
                    f"{index.path} already has the id {existing_ids[0]!r}, and the input's id column was "
                    "guessed. To replace rows, name that column in ids, as in FILE:NAME; or pass other ids."
                )

    def split_steps(self, first_row: int = 0) -> list[tuple[int, int]]:
        """Return the row ranges that are each committed: one full shard per thread of the cluster."""
        return split_range(self.row_count, count_task_slots() * SHARD_ROWS, first_row)

    def write_rows(self, writer: Writer, job_key: str, final_metadata: Mapping[str, JsonValue]) -> None:
        """Add the rows that earlier runs of the job have not, and commit them with `final_metadata`."""
        other_jobs = dict(writer.snapshot.user_metadata.get(PENDING_JOBS_KEY, {}))
        steps = self.split_steps(other_jobs.pop(job_key, 0))
        has_several_steps = len(self.split_steps()) > 1
        for start, stop in track_progress(steps, "Adding" if len(steps) > 1 else "", len(steps)):
            metadata = self.metadata.slice_rows(start, stop)
            if isinstance(self.content, dict):
                views = {view: source.slice_rows(start, stop) for view, source in self.content.items()}
                writer.add_rows(views, metadata)
            else:
                writer.add_rows(self.content[start:stop], metadata)
            if has_several_steps:
                writer.commit(settings={PENDING_JOBS_KEY: other_jobs | {job_key: stop}}, maintain=False)
        writer.commit(settings={PENDING_JOBS_KEY: other_jobs or None, **final_metadata})


def _validate_range(source: Source, row_range: tuple[int, int]) -> None:
    source.read(*row_range)
