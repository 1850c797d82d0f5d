"""Computes deduplication plans on a background thread, and serves them in pages and as CSV."""

import io
import secrets
import threading
import time
from collections import OrderedDict
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextvars import copy_context
from queue import SimpleQueue
from types import TracebackType
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from starlette.exceptions import HTTPException

import streamhash
from streamhash.api.index import Index
from streamhash.io.serialization import convert_to_json_value, write_csv_rows
from streamhash.runtime.progress import report_progress_to
from streamhash.server.columns import convert_columns, list_default_columns
from streamhash.server.messages import convert_for_client
from streamhash.server.schemas import DuplicateGroup, DuplicatesRequest, JobResponse, PlanRequest

MAX_JOBS = 4
MAX_MEMBERS_SHOWN = 24
_ABANDONED_SECONDS = 5  # a job that nobody has polled for this long yields to a queued one
_CSV_BATCH_SIZE = 4096


class Plan:
    """A deduplication plan, sorted by group with the kept row first."""

    def __init__(self, table: pa.Table) -> None:
        self.table = table.sort_by([("group", "ascending"), ("keep", "descending")])
        self._group_numbers, starts = np.unique(self.table["group"].to_numpy(), return_index=True)
        self._offsets = np.append(starts, len(table))

    def summarize(self, response: JobResponse) -> None:
        """Fill in the totals of `response`."""
        response.group_count = len(self._group_numbers)
        response.removable_rows = len(self.table) - (pc.sum(self.table["keep"]).as_py() or 0)
        if "reclaimable_bytes" in self.table.column_names:
            response.removable_bytes = pc.sum(self.table["reclaimable_bytes"]).as_py() or 0

    def read_groups(self, index: Index, offset: int, limit: int) -> list[DuplicateGroup]:
        """Return groups [offset, offset + limit), each member with its columns from `index`."""
        column_names = list_default_columns(index)
        groups = []
        for group_index in range(offset, min(offset + limit, len(self._group_numbers))):
            start, stop = self._offsets[group_index : group_index + 2].tolist()
            rows = _read_rows(self.table[start : min(stop, start + MAX_MEMBERS_SHOWN)])
            columns = index.get([row["id"] for row in rows], columns=column_names).columns
            members: list[dict[str, Any]] = [
                {name: convert_for_client(value) for name, value in row.items()}
                | {"columns": convert_columns(columns, row_index)}
                for row_index, row in enumerate(rows)
            ]
            groups.append(DuplicateGroup(rows[0]["group"], stop - start, members))
        return groups

    def generate_csv(self, overrides: PlanRequest) -> Iterator[bytes]:
        """Yield the columns group, id, keep and distance as CSV, with the user's choices applied."""
        table = self.table.select(["group", "id", "keep", "distance"])
        kept_ids = set(map(str, overrides.keep))
        is_selected = np.array(
            [str(row["id"]) in kept_ids for row in _iterate_rows(table.select(["id"]))], dtype=bool
        )
        if is_selected.sum() < len(kept_ids):
            raise HTTPException(422, "`keep` lists an id that is not in this plan.")
        groups = table["group"].to_numpy()
        keep = np.where(np.isin(groups, groups[is_selected]), is_selected, table["keep"].to_numpy())
        keep |= np.isin(groups, overrides.keep_groups)
        return _encode_csv(table.set_column(2, "keep", pa.array(keep, pa.bool_())))


def _read_rows(table: pa.Table | pa.RecordBatch) -> list[dict[str, Any]]:
    """Return the rows as dictionaries. Arrow holds ids as binary if a file name is not UTF-8."""
    rows = table.to_pylist()
    for row in rows:
        if isinstance(row["id"], bytes):
            row["id"] = row["id"].decode(errors="surrogateescape")
    return rows


def _iterate_rows(table: pa.Table) -> Iterator[dict[str, Any]]:
    for batch in table.to_batches(_CSV_BATCH_SIZE):
        yield from _read_rows(batch)


def _encode_csv(table: pa.Table) -> Iterator[bytes]:
    yield f"{','.join(table.column_names)}\n".encode()
    for batch in table.to_batches(_CSV_BATCH_SIZE):
        text = io.StringIO()
        write_csv_rows(text, (list(map(convert_to_json_value, row.values())) for row in _read_rows(batch)))
        yield text.getvalue().encode(errors="surrogateescape")


class Job:
    """One plan over one commit. The worker thread writes the progress, `plan` and `error`."""

    def __init__(self, index: Index, request: DuplicatesRequest) -> None:
        self.id = secrets.token_hex(8)
        self.index = index
        self.commit_count = index.info()["commits"]
        self.request = request
        self.is_started = False
        self.is_cancelled = False
        self.last_poll_time = time.monotonic()
        self.stage = ""
        self.progress: float | None = None
        self.plan: Plan | None = None
        self.error: Exception | None = None
        self.error_traceback: TracebackType | None = None

    def get_status(self, offset: int, limit: int) -> JobResponse:
        """Return the progress, or a page of the finished plan. Raise the error of a failed job."""
        self.last_poll_time = time.monotonic()
        if self.error is not None:
            raise self.error.with_traceback(self.error_traceback)  # which each raise would extend
        if self.plan is None:
            return JobResponse(self.id, "running" if self.is_started else "queued", self.stage, self.progress)
        response = JobResponse(self.id, "finished", groups=self.plan.read_groups(self.index, offset, limit))
        self.plan.summarize(response)
        return response


class DeduplicationService:
    """Runs one job at a time, and retains the last MAX_JOBS."""

    def __init__(self, index: Index) -> None:
        self._path = index.path
        self._jobs: OrderedDict[str, Job] = OrderedDict()
        self._lock = threading.Lock()
        self._queue: SimpleQueue[Job | None] = SimpleQueue()
        # A daemon thread, so that a long kernel cannot delay the exit of the process.
        threading.Thread(target=copy_context().run, args=[self._run_jobs], daemon=True).start()

    def start_job(self, request: DuplicatesRequest) -> Job:
        """Return the job for `request` on the latest commit, which is created unless it exists."""
        new_job = Job(Index(self._path), request)
        with self._lock:
            for job in self._jobs.values():
                if (job.request, job.commit_count, job.error) == (request, new_job.commit_count, None):
                    self._jobs.move_to_end(job.id)
                    return job
            if len(self._jobs) >= MAX_JOBS:
                self._jobs.popitem(last=False)[1].is_cancelled = True
            self._jobs[new_job.id] = new_job
        self._queue.put(new_job)
        return new_job

    def get_job(self, job_id: str) -> Job:
        if (job := self._jobs.get(job_id)) is None:
            raise HTTPException(404, "This deduplication job has expired. Start it again.")
        return job

    def close(self) -> None:
        with self._lock:
            for job in self._jobs.values():
                job.is_cancelled = True
        self._queue.put(None)

    def _run_jobs(self) -> None:
        while (job := self._queue.get()) is not None:
            job.is_started = True
            try:
                job.plan = self._compute_plan(job)
            except CancelledError:
                with self._lock:
                    self._jobs.pop(job.id, None)
            except Exception as error:  # raised again in the request that polls the job
                job.error_traceback = error.__traceback__
                job.error = error

    def _compute_plan(self, job: Job) -> Plan:
        def record_progress(label: str, completed: int, total: int | None) -> None:
            is_abandoned = time.monotonic() - job.last_poll_time > _ABANDONED_SECONDS
            if job.is_cancelled or (is_abandoned and not self._queue.empty()):
                raise CancelledError
            job.stage = label
            job.progress = completed / total if total else None

        record_progress("Finding duplicates", 0, None)
        request = job.request
        with report_progress_to(record_progress):
            table = streamhash.plan_deduplication(
                job.index, keep=request.keep, where=request.where or None, max_distance=request.max_distance
            )
        return Plan(table)
