"""Measures an index on the user's queries, against exact search and against labels."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from streamhash.api.arguments import Filter, PathArgument
from streamhash.api.index import Index
from streamhash.api.queries import open_feature_views
from streamhash.core.ids import IdColumn
from streamhash.core.labels import Labels
from streamhash.core.metric import Metric
from streamhash.core.source import Source
from streamhash.errors import InputError
from streamhash.evaluation.ranking import RankingScorer, get_query_batch_size
from streamhash.evaluation.report import RANKING_TITLES, Report, Scores
from streamhash.evaluation.rows import RowSet, compute_code_statistics
from streamhash.limits import MAX_K, validate_integer
from streamhash.models.base import read_view_batch
from streamhash.readers.codes import open_codes
from streamhash.readers.features import Features, open_views
from streamhash.readers.labels import LabelInput, open_labels
from streamhash.runtime.executor import Client, get_client, map_blocks, use_client
from streamhash.runtime.memory import split_range
from streamhash.runtime.progress import track_progress

type QuerySet = dict[str, Source] | np.ndarray  # features by view, or packed codes

_MAX_RECALL_SHORTFALL = 0.05
_MAX_HITS_PER_SEARCH = 1 << 16
_MAX_QUERIES_PER_SEARCH = 1024
_CURVE_POINT_COUNT = 40  # on a linear scale, and again on a logarithmic one


def evaluate(
    index: Index | PathArgument,
    queries: Features,
    labels: LabelInput | None = None,
    *,
    k: int = 10,
    recall: float = 0.95,
    where: Filter | None = None,
    top: Sequence[int] = (100, 500, 1000),
    rankings: Sequence[str] = tuple(RANKING_TITLES),
    row_labels: LabelInput | None = None,
    codes: bool = False,
    client: Client | None = None,
) -> Report:
    """Measure `index` on `queries`: features, a mapping of views, or packed codes if `codes` is true.

    Recall@k of `index.search(queries, k, recall=recall, where=where)` is measured against exact search,
    with a Python warning if it is low. Each view of a mapping is also measured alone. If the index has one
    view, the mapping may name any query sets, such as the images and texts of a joint encoder.

    With the queries' `labels`, a row is relevant if it shares a class with the query. Each of `rankings`
    then gets tie-aware mAP, mAP and precision at `k` and at each of `top`, and a curve. `row_labels` has
    an entry per live row in insertion order, and replaces the stored labels.
    """
    k = validate_integer("k", k, 1, MAX_K)
    top = sorted({k, *(validate_integer("top", depth, 1, MAX_K) for depth in top)})
    if not rankings or not set(rankings) <= RANKING_TITLES.keys():
        raise InputError(
            f"rankings must list some of {', '.join(map(repr, RANKING_TITLES))}, got {rankings!r}."
        )
    with use_client(client):
        row_set = _select_rows(index if isinstance(index, Index) else Index(index), where, row_labels)
        combined_sets, view_sets = _open_queries(row_set.index, queries, codes)
        query_count = _count_queries(combined_sets[0])
        if not query_count:
            raise InputError("There are no queries. Pass at least one.")
        query_labels = (
            None if labels is None else open_labels(labels, query_count, _get_ids(combined_sets[0]))
        )
        bit_balance, distinct_count = compute_code_statistics(row_set) if row_set.index.bits else ([], None)
        evaluation = _Evaluation(row_set, query_labels, k, recall, top, rankings)

        def create_report(description: str, query_set: QuerySet) -> Report:
            report = Report(rows=row_set.row_count, queries=query_count, bits=row_set.index.bits, k=k)
            report.update(bit_balance=bit_balance, distinct_codes=distinct_count)
            report.update(evaluation.measure_recall(query_set) | evaluation.score_rankings(query_set))
            report.update(views={}, warnings=[])
            if report.recall is not None and report.recall < recall - _MAX_RECALL_SHORTFALL:
                report.warnings.append(
                    f"Recall@{k} of the {description} is {report.recall:.2f}, below recall={recall:g}. "
                    "Search with a higher recall, or with recall=1 for exact results."
                )
            return report

        view_reports = {
            view: create_report(f"{view} queries", query_set) for view, query_set in view_sets.items()
        }
        if len(view_reports) == len(combined_sets):
            report = Report(_average_fields(list(view_reports.values())), warnings=[])
        else:
            report = create_report("queries", combined_sets[0])
    report["views"] = view_reports
    report.warnings.extend(
        message for view_report in view_reports.values() for message in view_report.warnings
    )
    for message in report.warnings:
        warnings.warn(message, stacklevel=2)
    return report


def match_ids(ids: np.ndarray, expected_ids: np.ndarray) -> np.ndarray:
    """Return a Boolean array shaped like `ids`: whether each is in the same row of `expected_ids`."""
    rows = zip(ids.tolist(), map(set, expected_ids.tolist()), strict=True)
    return np.array([[row_id in expected for row_id in row] for row, expected in rows], bool)


@dataclass(frozen=True)
class _Evaluation:
    """The parameters that all query sets share."""

    row_set: RowSet
    query_labels: Labels | None
    k: int
    recall: float
    top: list[int]
    rankings: Sequence[str]

    @property
    def cutoffs(self) -> list[int]:
        row_count = self.row_set.row_count
        return sorted({min(depth, row_count) for depth in self.top} | {row_count})

    @property
    def depths(self) -> list[int]:
        scales = [
            space(1, self.row_set.row_count, _CURVE_POINT_COUNT) for space in (np.geomspace, np.linspace)
        ]
        return sorted({*self.cutoffs, *np.concatenate(scales).round().astype(int).tolist()})

    def measure_recall(self, queries: QuerySet) -> dict[str, float | None]:
        index = self.row_set.index
        if isinstance(queries, np.ndarray) or not index.has_vectors:
            return {"recall": None, "code_recall": None}
        search = partial(index.search, k=self.k, where=self.row_set.where)
        batch_size = max(1, min(_MAX_QUERIES_PER_SEARCH, _MAX_HITS_PER_SEARCH // self.k))
        query_ranges = split_range(_count_queries(queries), batch_size)
        hit_count = code_hit_count = expected_count = 0
        for query_range in track_progress(query_ranges, "Searching exactly", len(query_ranges)):
            batch = read_view_batch(queries, query_range)
            features = batch if index.model else next(iter(batch.values()))
            hits = search(features, recall=self.recall)
            exact = hits if self.recall == 1 else search(features, recall=1)
            ties_with_last = np.isclose(hits.distances, exact.distances[:, -1:], rtol=1e-6, atol=0)
            hit_count += int((match_ids(hits.ids, exact.ids) | ties_with_last).sum())
            if index.model:
                code_hit_count += int(match_ids(search(features, rescore=False).ids, exact.ids).sum())
            expected_count += exact.ids.size
        code_recall = code_hit_count / expected_count if index.model else None
        return {"recall": hit_count / expected_count, "code_recall": code_recall}

    def score_rankings(self, queries: QuerySet) -> dict[str, Any]:
        fields: dict[str, Any] = dict.fromkeys([*RANKING_TITLES, "map", "unmatched_queries"])
        if self.query_labels is None:
            return fields
        scores: dict[str, Scores] = {}
        for name in self.rankings:
            if (ranking := self._resolve_ranking(name, queries)) is None:
                continue
            if ranking not in scores:
                scores[ranking], fields["unmatched_queries"] = self._score_ranking(ranking, queries)
            fields[name] = scores[ranking]
        fields["map"] = fields["search"] and fields["search"].map
        return fields

    def _resolve_ranking(self, name: str, queries: QuerySet) -> str | None:
        """Without vectors or query weights, one ranking equals another and is scored once."""
        index = self.row_set.index
        if isinstance(queries, np.ndarray):
            return "hamming"
        if name == "search" and index.has_vectors:
            return "search"
        if index.model is None:
            return None
        return "codes" if name != "hamming" and index.model.has_query_weights else "hamming"

    def _score_ranking(self, ranking: str, queries: QuerySet) -> tuple[Scores, int]:
        """Return the scores, and the number of queries that have no relevant row."""
        row_count = self.row_set.row_count
        query_ranges = split_range(_count_queries(queries), get_query_batch_size(row_count))
        work = partial(self._score_query_range, ranking, queries)
        label = f"Ranking by {RANKING_TITLES[ranking]}"
        if get_client() is None:  # each batch uses every core, and half of the memory budget
            results = list(map(work, track_progress(query_ranges, label, len(query_ranges))))
        else:
            results = list(map_blocks(work, query_ranges, label=label))
        hit_counts, average_precisions = map(np.vstack, zip(*results, strict=True))
        is_matched = hit_counts[:, -1] > 0
        if not is_matched.any():
            raise InputError(
                f"No query shares a class with a row of {self.row_set.index.path}. Label the queries with "
                "the index's classes, or pass row_labels if it was built without labels."
            )
        hit_counts = hit_counts[is_matched]
        depths, cutoffs = self.depths, self.cutoffs
        precisions = (hit_counts.mean(axis=0) / depths).tolist()
        recalls = (hit_counts / hit_counts[:, -1:]).mean(axis=0).tolist()
        mean_average_precisions = average_precisions[is_matched].mean(axis=0).tolist()
        scores = Scores(
            map=mean_average_precisions[-1],
            map_at={
                depth: mean_average_precisions[cutoffs.index(min(depth, row_count))] for depth in self.top
            },
            precision_at={depth: precisions[depths.index(min(depth, row_count))] for depth in self.top},
            curve={"depth": depths, "precision": precisions, "recall": recalls},
        )
        return scores, int((~is_matched).sum())

    def _score_query_range(
        self, ranking: str, queries: QuerySet, query_range: tuple[int, int]
    ) -> tuple[np.ndarray, np.ndarray]:
        assert self.query_labels is not None
        labels = self.query_labels.slice_rows(*query_range)
        scorer = RankingScorer(self.row_set, labels, np.array(self.depths), np.array(self.cutoffs))
        if isinstance(queries, np.ndarray):
            return scorer.score_hamming(queries[slice(*query_range)])
        index = self.row_set.index
        batch = read_view_batch(queries, query_range)
        if ranking == "search":
            vectors = index.model.compute_query_vectors(batch) if index.model else next(iter(batch.values()))
            return scorer.score_vectors(vectors, Metric(index.metric or Metric.L2))
        assert index.model is not None
        if ranking == "codes" and (weights := index.model.compute_query_weights(batch)) is not None:
            return scorer.score_weighted_codes(weights, index.model.compute_code_scales())
        return scorer.score_hamming(index.model.encode_batch(batch))


def _select_rows(index: Index, where: Filter | None, row_labels: LabelInput | None) -> RowSet:
    if not len(index):
        raise InputError(f"{index.path} is empty, so there is nothing to evaluate. Add rows first.")
    if not (row_count := index.count_rows(where)):
        raise InputError(f"No row of {index.path} matches where={str(where)!r:.200}. Use a broader filter.")
    labels = None if row_labels is None else open_labels(row_labels, len(index))
    if labels is not None and row_count < len(index):
        matching_ids, all_ids = (
            np.concatenate([batch.ids for batch in index.iter_rows(row_filter, None)])
            for row_filter in (where, None)
        )
        is_matching = np.fromiter(map(set(matching_ids.tolist()).__contains__, all_ids.tolist()), bool)
        labels = labels.take_rows(np.flatnonzero(is_matching))
    return RowSet(index, where, row_count, labels)


def _open_queries(index: Index, queries: Features, codes: bool) -> tuple[list[QuerySet], dict[str, QuerySet]]:
    """Return the query sets that the overall fields average over, and the query set of each view."""
    model = index.model
    if codes or (model is None and not index.has_vectors):
        if not index.bits:
            raise InputError(
                f"codes=True needs binary codes, but {index.path} has no model. Run refit first."
            )
        return [open_codes(queries, index.bits)], {}
    open_query_set = partial(open_feature_views, index.snapshot, remedy="Pass codes=True.")
    if not isinstance(queries, Mapping):
        return [open_query_set(queries)], {}
    if model is None or len(model.view_dimensions) == 1:
        named_sets: dict[str, QuerySet] = {
            name: open_query_set(source) for name, source in open_views(queries).items()
        }
        return list(named_sets.values()), named_sets
    views = open_query_set(queries)
    return [views], {view: {view: source} for view, source in views.items()}


def _count_queries(queries: QuerySet) -> int:
    return len(queries) if isinstance(queries, np.ndarray) else next(iter(queries.values())).row_count


def _get_ids(queries: QuerySet) -> IdColumn | None:
    return None if isinstance(queries, np.ndarray) else next(iter(queries.values())).ids


def _average_fields(values: list[Any]) -> Any:
    """Return the mean of JSON values that have the same structure."""
    first = values[0]
    if all(value == first for value in values):
        return first
    if isinstance(first, dict):
        keys = [key for key in first if key != "warnings"]
        return type(first)({key: _average_fields([value[key] for value in values]) for key in keys})
    return np.mean(values, axis=0).tolist()
