"""Kernelized sparse hashing (Zhang, Lu, Liu and Wu, 2015), out of core.

Rows are embedded in a kernel space and linked to their nearest neighbors. One atom is learned per bit,
such that a few atoms reconstruct each row and neighbors use the same atoms.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from streamhash.core.metric import Metric, parse_metric
from streamhash.core.source import Source
from streamhash.errors import InputError
from streamhash.graph.build import build_knn_graph
from streamhash.graph.laplacian import Laplacian
from streamhash.limits import MAX_BITS, validate_integer
from streamhash.models import schema
from streamhash.models.anchors import validate_kernel
from streamhash.models.ksph import KernelEmbedding, KsphModel
from streamhash.readers.features import Features
from streamhash.runtime.blas import limit_blas_threads
from streamhash.runtime.executor import Client, map_blocks, use_client
from streamhash.runtime.memory import get_block_row_count, split_range
from streamhash.runtime.scratch import Scratch, open_scratch
from streamhash.runtime.scratch_array import ScratchArray, create_mapped_array
from streamhash.training.arguments import (
    DEFAULT_BITS,
    check_histogram_source,
    open_single_view,
    validate_number,
    validate_seed,
)
from streamhash.training.ksph.dictionary import calibrate_penalty
from streamhash.training.ksph.embedding import fit_embedding
from streamhash.training.ksph.solver import learn_dictionary
from streamhash.training.sampling import compute_statistics, draw_sample

_MIN_SAMPLE_ROWS = 256
_MAX_SAMPLE_ROWS = 1 << 14
_MAX_SAMPLE_VALUES = 1 << 23
_PENALTY_SAMPLE_SIZE = 4096
_ROUNDING_SAMPLE_SIZE = 128
_MIN_TIE_TOLERANCE = 1e-5
_MAX_GRAPH_WEIGHT = 1000
_NEIGHBOR_COUNT = 10
_GRAPH_RECALL = 0.7  # the other edges also link near rows, and smooth the codes equally well


def get_default_active(bits: int) -> int:
    return max(1, min(bits // 4, max(3, round(bits**0.5 / 2))))


@limit_blas_threads()
def fit_ksph(
    features: Features,
    bits: int = DEFAULT_BITS,
    seed: int = 0,
    *,
    metric: str = "l2",
    active: float | None = None,
    kernel: str = "rbf",
    graph_weight: float = 2.0,
    client: Client | None = None,
) -> KsphModel:
    """Fit sparse codes of `bits` bits, of which `active` are set on average.

    `kernel` is "rbf", "linear", or "chi2" for histograms. `graph_weight` scales the term that makes
    neighbors share bits; at 0 no graph is built. `model.objective` has the value after each iteration.
    """
    metric = parse_metric(metric)
    validate_kernel(kernel)
    bits = validate_integer("bits", bits, 1, MAX_BITS)
    seed = validate_seed(seed)
    active = validate_number("active", get_default_active(bits) if active is None else active, 1, bits)
    graph_weight = validate_number("graph_weight", graph_weight, 0, _MAX_GRAPH_WEIGHT)
    rng = np.random.default_rng(seed)
    with use_client(client), open_scratch("ksph") as scratch:
        view, source = _open_training_view(features, bits, kernel)
        sample_size = min(_MAX_SAMPLE_ROWS, max(_MIN_SAMPLE_ROWS, _MAX_SAMPLE_VALUES // source.dimension))
        sample = draw_sample(source, sample_size, metric, rng)
        mean, rms_radius = compute_statistics(sample)
        rounding_sample = sample[:: 1 + len(sample) // _ROUNDING_SAMPLE_SIZE].copy()
        embedding = fit_embedding(sample, bits, kernel, seed)
        del sample
        graph = _build_graph(source, _NEIGHBOR_COUNT if graph_weight else 0, metric, seed)
        embedded = _embed_source(source, metric, embedding, scratch)
        embedded_sample = embedded[
            rng.choice(len(embedded), min(len(embedded), _MAX_SAMPLE_ROWS), replace=False)
        ]
        dictionary = learn_dictionary(
            embedded, embedded_sample, graph, graph_weight, bits, active, seed, scratch
        )
    model = KsphModel(
        view,
        metric,
        mean,
        rms_radius,
        embedding,
        **dictionary._asdict(),
        graph_weight=graph_weight,
        active=active,
        penalty=0.0,
        tie_tolerance=0.0,
    )
    affinities = model.compute_affinities(embedded_sample[:_PENALTY_SAMPLE_SIZE])
    return replace(
        model,
        penalty=calibrate_penalty(model.gram, affinities, graph_weight, active),
        tie_tolerance=max(4 * _measure_rounding_error(model, rounding_sample), _MIN_TIE_TOLERANCE),
    )


def _open_training_view(features: Features, bits: int, kernel: str) -> tuple[str, Source]:
    view, source = open_single_view(features, "KSpH")
    if source.row_count < bits:
        raise InputError(
            f"{source.name} has {source.row_count:,} rows, fewer than the {bits:,} atoms (one per bit) that "
            "KSpH learns from them. Pass more rows, lower bits, or use method='itq'."
        )
    if kernel == schema.CHI_SQUARED_KERNEL:
        check_histogram_source(source)
    return view, source


def _build_graph(source: Source, k: int, metric: Metric, seed: int) -> Laplacian:
    """Link each row to `k` neighbors with equal weights, such that the mean degree is 1."""
    neighbors = np.empty((source.row_count, 0), np.int64)
    if k:
        # The largest inner products are with the rows of largest norm, which says nothing about locality.
        graph_metric = Metric.L2 if metric is Metric.INNER_PRODUCT else metric
        neighbors, _ = build_knn_graph(source, k, metric=graph_metric, recall=_GRAPH_RECALL, seed=seed)
    weights = np.broadcast_to(np.float32(0.5 / max(1, neighbors.shape[1])), neighbors.shape)
    return Laplacian.from_neighbors([(neighbors, weights)], create_mapped_array)


def _embed_source(
    source: Source, metric: Metric, embedding: KernelEmbedding, scratch: Scratch
) -> ScratchArray:
    embedded = scratch.create_array((source.row_count, embedding.basis.shape[1]), np.float32)
    block_size = get_block_row_count(2 * max(source.dimension, len(embedding.kernel)))
    work = partial(_embed_range, source, metric, embedding, embedded)
    for _ in map_blocks(work, split_range(source.row_count, block_size), label="Applying the kernel"):
        pass
    return embedded


def _embed_range(
    source: Source,
    metric: Metric,
    embedding: KernelEmbedding,
    output: ScratchArray,
    row_range: tuple[int, int],
) -> None:
    output[slice(*row_range)] = embedding(metric.normalize(source.read(*row_range)))


def _measure_rounding_error(model: KsphModel, vectors: np.ndarray) -> float:
    """Return the largest difference between batched and reproducible affinities."""
    batched = model.compute_affinities(model.embedding(vectors))
    reproducible = model.compute_affinities(model.embedding.embed_reproducibly(vectors))
    return float(np.abs(batched - reproducible).max())
