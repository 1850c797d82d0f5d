"""Compares methods and code lengths on the user's data, with held-out queries."""

from __future__ import annotations

import logging
import os
import shutil
import tempfile
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from streamhash.api.index import Index
from streamhash.api.lifecycle import create
from streamhash.core.labels import Labels
from streamhash.core.metric import parse_metric
from streamhash.core.source import Source
from streamhash.errors import InputError
from streamhash.evaluation.evaluate import evaluate, match_ids
from streamhash.evaluation.plots import create_figure, save_figure
from streamhash.evaluation.report import Record
from streamhash.limits import MAX_BITS, MAX_ROWS, validate_integer
from streamhash.models.inputs import open_model_views
from streamhash.readers.features import Features, open_views
from streamhash.readers.labels import LabelInput, open_labels
from streamhash.runtime.executor import Client, use_client
from streamhash.runtime.scratch_array import create_scratch_root
from streamhash.training.arguments import validate_seed
from streamhash.training.fit import fit_model, validate_method
from streamhash.training.sampling import select_rows

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_logger = logging.getLogger("streamhash")

_MAX_QUERY_COUNT = 1000
_HELD_OUT_FRACTION = 0.1
_MIN_ROW_COUNT = 10
_MAX_K = 1000
_CANDIDATE_FACTOR = 10
# Each field of a result, with its heading and format in the printed table.
_COLUMNS = {
    "method": ("method", "s"),
    "bits": ("bits", "d"),
    "map": ("mAP", ".3f"),
    "hamming_map": ("Hamming mAP", ".3f"),
    "recall": ("recall@{k}", ".3f"),
    "candidate_recall": ("in top {candidate_count}", ".3f"),
    "bytes_per_row": ("bytes/row", "d"),
    "fit_seconds": ("fit s", ".2f"),
    "query_microseconds": ("query µs", ".1f"),
}


class Comparison(list[Record]):
    """One record of JSON values per method and code length. It prints as a table."""

    def __init__(self, results: Iterable[Record], k: int) -> None:
        super().__init__(results)
        self.k = k

    def __repr__(self) -> str:
        columns = [
            [heading.format(k=self.k, candidate_count=_CANDIDATE_FACTOR * self.k)]
            + [format(result[field], format_spec) for result in self]
            for field, (heading, format_spec) in _COLUMNS.items()
            if all(result[field] is not None for result in self)
        ]
        aligned = [[cell.rjust(max(map(len, column))) for cell in column] for column in columns]
        return "\n".join("  ".join(row) for row in zip(*aligned, strict=True))

    def plot(self, path: str | os.PathLike[str] | None = None) -> Figure:
        """Return a Matplotlib figure of quality against code length, and save it if `path` is given."""
        panels = {
            "recall": f"Recall@{self.k} by codes alone",
            "map": "mAP",
            "query_microseconds": "µs per query",
        }
        fields = [field for field in panels if self[0][field] is not None]
        figure = create_figure(len(fields))
        all_bits = sorted({result.bits for result in self})
        for axes, field in zip(figure.axes, fields, strict=True):
            for method in dict.fromkeys(result.method for result in self):
                points = [(result.bits, result[field]) for result in self if result.method == method]
                axes.plot(*zip(*points, strict=True), "o-", label=method)
            axes.set(title=panels[field], xlabel="bits", xscale="log", ylim=(0, None))
            axes.set_xticks(all_bits, map(str, all_bits))
            axes.minorticks_off()
            axes.grid(alpha=0.3)
        figure.axes[0].legend()
        if path is not None:
            save_figure(figure, path)
        return figure


@dataclass(frozen=True)
class _Split:
    views: Mapping[str, Source]
    labels: Labels | None

    def __len__(self) -> int:
        return next(iter(self.views.values())).row_count

    def take_rows(self, row_indices: np.ndarray) -> _Split:
        row_indices = np.sort(row_indices)
        labels = None if self.labels is None else self.labels.take_rows(row_indices)
        return _Split(select_rows(self.views, row_indices), labels)


def compare(
    features: Features,
    queries: Features | None = None,
    labels: LabelInput | None = None,
    *,
    query_labels: LabelInput | None = None,
    methods: str | Sequence[str] | None = None,
    bits: int | Sequence[int] = (16, 32, 64),
    metric: str = "l2",
    k: int = 10,
    max_rows: int = 100_000,
    class_vectors: object = None,
    seed: int = 0,
    client: Client | None = None,
) -> Comparison:
    """Fit each of `methods` at each of `bits` on up to `max_rows` rows, and measure search by codes alone.

    Without `queries`, a tenth of the rows is held out. mAP needs `labels`, and is measured on `queries` if
    they have labels, and else on held-out rows. By default every method that applies is compared. Of
    several views, MESH learns from all; the other methods, and all queries, use the first.
    """
    metric = parse_metric(metric)
    k = validate_integer("k", k, 1, _MAX_K)
    max_rows = validate_integer("max_rows", max_rows, _MIN_ROW_COUNT, MAX_ROWS)
    bit_counts = sorted(
        {validate_integer("bits", count, 1, MAX_BITS) for count in np.ravel(np.array(bits, object))}
    )
    rng = np.random.default_rng(validate_seed(seed))
    with use_client(client), tempfile.TemporaryDirectory(dir=create_scratch_root()) as directory:
        rows = _open_split(open_views(features), labels)
        methods = _select_methods(methods, rows.labels is not None)
        if not methods or not bit_counts:
            raise InputError("methods and bits must each have at least one value.")
        if class_vectors is not None and "mesh" not in methods:
            raise InputError(f"class_vectors requires 'mesh' in methods, got {methods!r}.")
        view, source = next(iter(rows.views.items()))
        database, recall_queries, labeled_queries = _split_rows(rows, queries, query_labels, max_rows, rng)
        exact_index = create(Path(directory, "exact"), dimension=source.dimension, metric=metric)
        with exact_index.writer() as writer:
            writer.add(database.views[view], np.arange(len(database)), columns=False)
        query_vectors = recall_queries.views[view].read(0, len(recall_queries))
        exact_ids = exact_index.search(query_vectors, k, recall=1).ids
        results = []
        for method in methods:
            views = dict(database.views) if method == "mesh" else {view: database.views[view]}
            method_vectors = class_vectors if method == "mesh" else None
            for bit_count in bit_counts:
                start_time = time.perf_counter()
                model = fit_model(
                    views, database.labels, method, bit_count, metric, seed, class_vectors=method_vectors
                )
                fit_seconds = time.perf_counter() - start_time
                index = create(Path(directory, f"{method}-{bit_count}"), model, codes_only=True)
                with index.writer() as writer:
                    writer.add(views, np.arange(len(database)), database.labels, columns=False)
                fields = {"method": method, "bits": bit_count, "bytes_per_row": -(-bit_count // 8)}
                fields |= {"fit_seconds": fit_seconds} | _measure_map(index, view, labeled_queries)
                fields |= _measure_search(index, {view: query_vectors}, exact_ids)
                results.append(Record({field: fields[field] for field in _COLUMNS}))
                shutil.rmtree(index.path)
    return Comparison(results, k)


def _open_split(views: Mapping[str, Source], labels: LabelInput | None) -> _Split:
    source = next(iter(views.values()))
    return _Split(
        views, source.labels if labels is None else open_labels(labels, source.row_count, source.ids)
    )


def _select_methods(methods: str | Sequence[str] | None, has_labels: bool) -> list[str]:
    if methods is None:
        return ["itq", "ksph", "mesh"] if has_labels else ["itq", "ksph"]
    selected = list(dict.fromkeys(map(validate_method, [methods] if isinstance(methods, str) else methods)))
    if "mesh" in selected and len(selected) > 1 and not has_labels:
        _logger.warning("MESH is not compared, because it needs labels.")
        selected.remove("mesh")
    return selected


def _split_rows(
    rows: _Split,
    queries: Features | None,
    query_labels: LabelInput | None,
    max_rows: int,
    rng: np.random.Generator,
) -> tuple[_Split, _Split, _Split | None]:
    """Return the database, the queries for recall, and any queries for mAP."""
    if len(rows) < _MIN_ROW_COUNT:
        raise InputError(f"features has {len(rows)} rows, and a comparison needs at least {_MIN_ROW_COUNT}.")
    if query_labels is not None and (queries is None or rows.labels is None):
        raise InputError("query_labels requires queries, and labels for the rows.")
    view, source = next(iter(rows.views.items()))
    external = None
    if queries is not None:
        query_views = open_views(queries)
        query_source = query_views.get(view) or next(iter(query_views.values()))
        external = _open_split(open_model_views({view: query_source}, {view: source.dimension}), query_labels)
        if not len(external):
            raise InputError("There are no queries. Pass at least one.")
        external = external.take_rows(
            rng.choice(len(external), min(len(external), _MAX_QUERY_COUNT), replace=False)
        )
    held_out_rows = np.empty(0, np.int64)
    if external is None or (external.labels is None and rows.labels is not None):
        candidates = len(rows) if rows.labels is None else np.flatnonzero(np.diff(rows.labels.offsets))
        candidate_count = candidates if isinstance(candidates, int) else len(candidates)
        if candidate_count < 2:
            raise InputError(f"labels covers {candidate_count} rows, which is too few to hold out queries.")
        query_count = max(1, min(_MAX_QUERY_COUNT, int(_HELD_OUT_FRACTION * candidate_count)))
        held_out_rows = rng.choice(candidates, query_count, replace=False)
    sampled_rows = rng.choice(len(rows), min(len(rows), max_rows + len(held_out_rows)), replace=False)
    database = rows.take_rows(sampled_rows[~np.isin(sampled_rows, held_out_rows)][:max_rows])
    _logger.info("Comparing on %s of %s rows.", f"{len(database):,}", f"{len(rows):,}")
    held_out = rows.take_rows(held_out_rows)
    labeled_queries = None if rows.labels is None else held_out or external
    return database, external or held_out, labeled_queries


def _measure_map(index: Index, view: str, queries: _Split | None) -> dict[str, float | None]:
    if queries is None:
        return {"map": None, "hamming_map": None}
    report = evaluate(index, {view: queries.views[view]}, queries.labels, rankings=("codes", "hamming"))
    return {"map": report["codes"].map, "hamming_map": report["hamming"].map}


def _measure_search(index: Index, queries: dict[str, np.ndarray], exact_ids: np.ndarray) -> dict[str, float]:
    """The timed search comes second, so that it excludes the loading of kernels."""
    query_count, k = exact_ids.shape
    candidate_ids = index.search(queries, _CANDIDATE_FACTOR * k, recall=1, rescore=False).ids
    start_time = time.perf_counter()
    ids = index.search(queries, k, recall=1, rescore=False, threads=1).ids
    seconds = time.perf_counter() - start_time
    return {
        "recall": float(match_ids(exact_ids, ids).mean()),
        "candidate_recall": float(match_ids(exact_ids, candidate_ids).mean()),
        "query_microseconds": 1e6 * seconds / query_count,
    }
