"""knn_graph: the neighbor graph of features or of an index."""

from streamhash.api.arguments import Filter
from streamhash.api.index import Index
from streamhash.duplicates.features import (
    FeatureSource,
    collect_row_addresses,
    get_feature_metric,
    require_features,
)
from streamhash.errors import InputError
from streamhash.graph.build import KnnGraph, build_knn_graph
from streamhash.readers.features import Features, open_source
from streamhash.runtime.executor import Client, use_client
from streamhash.runtime.scratch import open_scratch


def knn_graph(
    features: Features | Index,
    k: int = 10,
    *,
    metric: str | None = None,
    recall: float = 0.9,
    seed: int = 0,
    where: Filter | None = None,
    client: Client | None = None,
) -> KnnGraph:
    """Return each row's nearest other rows: int64 row numbers and float32 distances, nearest first.

    Args:
        features: Any input, or an index. The rows of an index are numbered in insertion order, and
            `graph.ids` has their ids.
        k: Neighbors per row. The result has `min(k, row_count - 1)` columns.
        metric: "l2" or "cosine". The default is "cosine" for an index with that metric, and else "l2".
        recall: The fraction of the true neighbors to find. 1 is exhaustive, as small inputs always are.
        where: Restricts an index to the rows that match.
    """
    with use_client(client):
        if not isinstance(features, Index):
            if where is not None:
                raise InputError("where needs an index, because features have no columns. Omit where.")
            return build_knn_graph(open_source(features), k, metric=metric or "l2", recall=recall, seed=seed)
        view = features.view
        require_features(view.snapshot, "knn_graph")
        with open_scratch("index graph") as scratch:
            row_addresses = collect_row_addresses(view.snapshot, view.select_rows(where), scratch)
            source = FeatureSource(view.snapshot, row_addresses)
            metric = metric or get_feature_metric(view.snapshot)
            graph = build_knn_graph(source, k, metric=metric, recall=recall, seed=seed)
            graph.ids = view.snapshot.read_ids(row_addresses.array)
        return graph
