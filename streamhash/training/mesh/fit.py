"""Manifold-embedded semantic hashing: label propagation, unified codes, then a hash function per view."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from enum import IntEnum
from functools import cached_property, partial
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse import csr_array

from streamhash.core.labels import Labels
from streamhash.core.source import Source
from streamhash.errors import InputError
from streamhash.graph.build import build_knn_graph
from streamhash.graph.laplacian import Laplacian
from streamhash.graph.lle import build_lle_graph
from streamhash.limits import MAX_BITS, MAX_CLASSES, validate_integer
from streamhash.models import schema
from streamhash.models.base import ViewBatch
from streamhash.models.mesh.manifold import ManifoldEncoder
from streamhash.models.mesh.model import LABELS_VIEW, RESERVED_VIEWS, MeshModel
from streamhash.models.mesh.quantization import compute_signs
from streamhash.models.mesh.views import PcaEmbedding, ViewModel
from streamhash.readers.class_vectors import open_class_vectors
from streamhash.readers.features import Features, open_views
from streamhash.readers.labels import LabelInput, open_labels
from streamhash.runtime.blas import limit_blas_threads
from streamhash.runtime.executor import Client, map_blocks_locally, use_client
from streamhash.runtime.memory import get_block_row_count, get_memory_budget
from streamhash.runtime.scratch import Scratch, compute_source_digest, open_scratch
from streamhash.runtime.scratch_array import ScratchArray, create_mapped_array
from streamhash.training.arguments import DEFAULT_BITS, check_histogram_source, validate_seed
from streamhash.training.mesh.blocks import split_rows
from streamhash.training.mesh.classes import compute_class_gram, fit_class_model, fit_zero_shot_model
from streamhash.training.mesh.hashing import fit_pca_embedding, fit_view_model
from streamhash.training.mesh.initialization import (
    fit_split_axes,
    generate_codewords,
    project_rows,
    write_split_bits,
)
from streamhash.training.mesh.joint_graph import build_joint_graph, join_views
from streamhash.training.mesh.kernel_selection import KernelSelection, select_kernel
from streamhash.training.mesh.manifold import (
    align_manifold_encoder,
    compute_manifold_coordinates,
    compute_manifold_weight,
    fit_manifold_encoder,
)
from streamhash.training.mesh.pseudo_labels import PseudoLabeler
from streamhash.training.mesh.settings import MeshSettings
from streamhash.training.mesh.solver import learn_codes
from streamhash.training.mesh.training_set import TrainingSet, compute_class_weights
from streamhash.training.sampling import compute_statistics, find_inliers, select_rows

type StageResult = dict[str, Any]  # arrays and JSON values

_BITS_PER_SPLIT = 16
_MIN_ANCHOR_COUNT = 1024
_MAX_GRAM_COST = 1 << 40  # row_count * anchor_count^2
_BYTES_PER_ANCHOR_PAIR = 64  # the kernel, Gram and factor matrices that exist at one time
_MAX_SAMPLE_ROWS = 2048
_MAX_SAMPLE_VALUES = 1 << 24
_SAMPLE_BYTES_PER_VALUE = 48  # a sample with its copies, and headroom in the budget
_MAX_PSEUDO_LABELED_ROWS = 1 << 15  # more of them do not improve a regression on 2,048 anchors


class _RandomStream(IntEnum):
    """Each step has its own stream, so that a resumed fit draws the same numbers."""

    SAMPLE = 0
    PCA = 1
    CODES = 2
    CLASSES = 3
    PROPAGATION = 4
    MANIFOLD = 5


@limit_blas_threads()
def fit_mesh(
    views: Features,
    labels: LabelInput | None,
    class_vectors: object = None,
    bits: int = DEFAULT_BITS,
    seed: int = 0,
    *,
    client: Client | None = None,
    settings: MeshSettings | None = None,
) -> MeshModel:
    """Learn codes that all `views` of an item share.

    `views` is a mapping from name to features, or the features of one view. A row may have one class,
    several or none. `class_vectors` is a (class_count, dimension) array in sorted class order, a mapping
    from class to vector, or the path of a GloVe-format file. Repeating an interrupted call resumes it.
    """
    bits = validate_integer("bits", bits, 1, MAX_BITS)
    seed = validate_seed(seed)
    settings = MeshSettings() if settings is None else settings
    if not isinstance(settings, MeshSettings):
        raise InputError(f"settings must be a streamhash.MeshSettings, got {settings!r}.")
    validate_integer("splits", settings.splits or 0, 0, (bits - 1) // 2)
    with use_client(client):
        sources = open_views(views)
        for name in sources.keys() & RESERVED_VIEWS:
            raise InputError(f"The view name {name!r} is reserved for MESH queries. Use another name.")
        labels = _open_training_labels(labels, next(iter(sources.values())))
        vectors = None if class_vectors is None else open_class_vectors(class_vectors, labels.classes)
        if settings.kernel == schema.CHI_SQUARED_KERNEL:
            for source in sources.values():
                check_histogram_source(source)
        digests = [[name, compute_source_digest(source)] for name, source in sources.items()]
        inputs = (digests, labels.classes, labels.offsets, labels.class_indices, vectors)
        with open_scratch("mesh", *inputs, bits, seed, asdict(settings), get_memory_budget()) as scratch:
            return _MeshFit(sources, labels, vectors, bits, seed, settings, scratch).fit_model()


def _open_training_labels(labels: LabelInput | None, source: Source) -> Labels:
    if labels is None and source.labels is None:
        raise InputError("MESH learns from labels, and there are none. Pass labels, or use method='itq'.")
    labels = open_labels(source.labels if labels is None else labels, source.row_count, source.ids)
    used_classes = [labels.classes[index] for index in np.unique(labels.class_indices)]
    if len(used_classes) < 2:
        description = f"a single class, {used_classes[0]!r}" if used_classes else "no class"
        raise InputError(f"labels has {description}, and MESH needs two. Add classes, or use method='itq'.")
    if len(labels.classes) > MAX_CLASSES:
        raise InputError(
            f"labels has {len(labels.classes):,} classes, and MESH supports up to {MAX_CLASSES:,}. "
            "Merge or remove the rare ones."
        )
    return labels


@dataclass
class _MeshFit:
    """One fit. Its stages are saved in `scratch`, and each property is computed only if a stage needs it."""

    views: dict[str, Source]
    labels: Labels
    class_vectors: np.ndarray | None
    bits: int
    seed: int
    settings: MeshSettings
    scratch: Scratch

    def fit_model(self) -> MeshModel:
        learned = self.scratch.run_stage("codes", self._learn_codes)
        codewords = learned["codewords"][:]
        manifold = None
        if manifold_fields := schema.decode_fields(_load_arrays(learned), schema.MESH_MANIFOLD_FIELDS):
            manifold = ManifoldEncoder(**manifold_fields)

        def fit_hash_function(name: str) -> StageResult:
            return fit_view_model(
                name,
                self.training_set.views,
                self.pca_embeddings,
                self.kernel_selections[name],
                self.training_set.class_weights,
                learned["latent"],
                codewords if manifold is None else None,
                self.settings.literal,
            ).to_state()

        view_models = {}
        for name in self.views:
            state = self.scratch.run_stage(f"hash function of {name}", partial(fit_hash_function, name))
            view_models[name] = ViewModel.from_state(_load_arrays(state))
        classes = fit_class_model(
            self.labels.classes,
            self.class_vectors,
            self.training_set.class_weights,
            codewords,
            self.split_count,
            self._create_rng(_RandomStream.CLASSES),
        )
        anchors, anchor_weights = self.anchor_sample
        zero_shot = None
        if self.class_vectors is not None:
            zero_shot = fit_zero_shot_model(self.class_vectors, anchors, anchor_weights)
        model = MeshModel(
            view_models, classes, self.settings.literal, learned["objective"], manifold, zero_shot
        )
        label_weights = anchor_weights.toarray() if self.is_fully_labeled else None
        _, vectors = model.encode_with_vectors(
            anchors if label_weights is None else {**anchors, LABELS_VIEW: label_weights}
        )
        model.mean, model.rms_radius = compute_statistics(vectors)
        return model

    def _create_rng(self, stream: _RandomStream) -> np.random.Generator:
        return np.random.default_rng([self.seed, stream])

    @cached_property
    def labeled_rows(self) -> np.ndarray:
        return np.flatnonzero(np.diff(self.labels.offsets))

    @property
    def is_fully_labeled(self) -> bool:
        return len(self.labeled_rows) == len(self.labels)

    @property
    def propagates_labels(self) -> bool:
        return bool(self.settings.neighbours) and not self.is_fully_labeled

    @property
    def manifold_weight(self) -> float:
        if self.settings.literal or self.settings.splits or not self.propagates_labels:
            return 0.0
        return compute_manifold_weight(
            len(self.training_set), len(self.labeled_rows), len(self.labels.classes)
        )

    @property
    def split_count(self) -> int:
        if self.settings.literal or self.manifold_weight:
            return 0
        if self.settings.splits is not None:
            return int(self.settings.splits)
        return self.bits // _BITS_PER_SPLIT if self.settings.neighbours else 0

    @property
    def sample_size(self) -> int:
        max_value_count = min(_MAX_SAMPLE_VALUES, get_memory_budget() // _SAMPLE_BYTES_PER_VALUE)
        max_dimension = max(source.dimension for source in self.views.values())
        return min(_MAX_SAMPLE_ROWS, max(2, max_value_count // max_dimension))

    def _draw_view_samples(self) -> ViewBatch:
        """Return an independent sample of inliers from each view."""
        samples = {
            name: source.sample_rows(self.sample_size, self.seed) for name, source in self.views.items()
        }
        return {name: sample[find_inliers(sample)] for name, sample in samples.items()}

    @cached_property
    def pca_embeddings(self) -> dict[str, PcaEmbedding]:
        return {
            name: fit_pca_embedding(sample, self._create_rng(_RandomStream.PCA))
            for name, sample in self._draw_view_samples().items()
        }

    @cached_property
    def labeled_set(self) -> TrainingSet:
        class_weights = compute_class_weights(self.labels.take_rows(self.labeled_rows))
        return TrainingSet(select_rows(self.views, self.labeled_rows), class_weights)

    @cached_property
    def propagation(self) -> StageResult:
        return self.scratch.run_stage("propagation", self._propagate_labels)

    @cached_property
    def training_set(self) -> TrainingSet:
        if not self.propagates_labels:
            return self.labeled_set
        row_indices, *csr_arrays = (self.propagation[key][:] for key in ("rows", "data", "indices", "indptr"))
        class_weights = csr_array(tuple(csr_arrays), shape=(len(row_indices), len(self.labels.classes)))
        return TrainingSet(select_rows(self.views, row_indices), class_weights)

    @cached_property
    def anchor_sample(self) -> tuple[ViewBatch, csr_array]:
        count_by_cost = max(int((_MAX_GRAM_COST / len(self.labels)) ** 0.5), _MIN_ANCHOR_COUNT)
        count_by_memory = int((get_memory_budget() / _BYTES_PER_ANCHOR_PAIR) ** 0.5)
        count = self.settings.anchors or min(count_by_cost, count_by_memory, self.sample_size)
        return self.training_set.draw_sample(count, self._create_rng(_RandomStream.SAMPLE))

    @cached_property
    def kernel_selections(self) -> dict[str, KernelSelection]:
        anchors, class_weights = self.anchor_sample
        select = partial(select_kernel, class_weights=class_weights.toarray(), settings=self.settings)
        return dict(zip(anchors, map_blocks_locally(select, list(anchors.values())), strict=True))

    def _propagate_labels(self) -> StageResult:
        """Propagate over all rows. Return the labeled rows and a sample of the others, with their weights."""
        rng = self._create_rng(_RandomStream.PROPAGATION)
        anchor_count = min(self.sample_size, _MIN_ANCHOR_COUNT)
        labeled_sample = self.labeled_set.draw_sample(anchor_count, rng)
        joined = join_views(self.views, self._draw_view_samples(), *labeled_sample, rng, self.scratch)
        graph = build_joint_graph(joined, self.settings.neighbours, self.seed)
        unlabeled_rows = np.flatnonzero(np.diff(self.labels.offsets) == 0)
        if len(unlabeled_rows) > _MAX_PSEUDO_LABELED_ROWS:
            unlabeled_rows = np.sort(rng.choice(unlabeled_rows, _MAX_PSEUDO_LABELED_ROWS, replace=False))
        label_weights = self.labeled_set.class_weights
        labeler = PseudoLabeler(
            self.views,
            self.labeled_rows,
            label_weights,
            self.pca_embeddings,
            anchor_count,
            self.settings,
            self.scratch,
        )
        probabilities = labeler.predict_classes(graph, unlabeled_rows, rng)
        reached = np.flatnonzero(np.diff(probabilities.indptr))
        row_indices = np.concatenate([self.labeled_rows, unlabeled_rows[reached]])
        order = np.argsort(row_indices)
        row_indices = row_indices[order]
        weights = sparse.vstack([label_weights, probabilities[reached]], format="csr")[order]
        if len(row_indices) < len(joined):
            subset = self.scratch.create_array((len(row_indices), joined.shape[1]), np.float32)
            for rows in split_rows(len(subset)):
                subset[rows] = joined[row_indices[rows]]
            joined.discard()
            graph = build_joint_graph(subset, self.settings.neighbours, self.seed)
        weights.sort_indices()  # SciPy would do that in place, and a resumed stage is read-only
        graph_arrays = {f"graph.{name}": array for name, array in vars(graph).items()}
        csr_arrays = {"data": weights.data, "indices": weights.indices, "indptr": weights.indptr}
        return {"rows": row_indices, **csr_arrays, **graph_arrays}

    def _build_graph(self) -> Laplacian | None:
        """Return the graph on the training set: the joint graph, or the sum of each view's LLE graph."""
        if not self.settings.neighbours:
            return None
        if self.propagates_labels and not self.settings.literal:
            arrays = {
                key.removeprefix("graph."): value for key, value in self.propagation.items() if "." in key
            }
            return Laplacian(**_load_arrays(arrays))

        def build_view_graph(source: Source) -> Mapping[str, object]:
            neighbors, _ = build_knn_graph(source, self.settings.neighbours, seed=self.seed)
            return build_lle_graph(source, neighbors, self.scratch)

        stages = [
            self.scratch.run_stage(f"graph of {name}", partial(build_view_graph, source))
            for name, source in self.training_set.views.items()
        ]
        graphs = [(stage["neighbors"], stage["weights"]) for stage in stages]
        return Laplacian.from_neighbors(graphs, create_mapped_array)

    def _learn_codes(self) -> StageResult:
        """Return the codewords, the objective, the latent regression targets and any manifold encoder."""
        class_weights = self.training_set.class_weights
        class_count = len(self.labels.classes)
        graph = self._build_graph()
        class_gram = compute_class_gram(self.class_vectors, class_count, self.settings.literal)
        codes = create_mapped_array((len(self.training_set), self.bits), np.int8)
        blocks = split_rows(len(codes), get_block_row_count(4 * max(self.bits, class_count)))
        latent = codes
        manifold = None
        if graph is not None and (weight := self.manifold_weight):
            rng = self._create_rng(_RandomStream.MANIFOLD)
            latent = compute_manifold_coordinates(graph, class_count, weight, rng)
            manifold = fit_manifold_encoder(class_weights, latent, weight, class_gram, self.bits, rng)
            for rows in blocks:
                codes[rows] = compute_signs(
                    manifold.compute_real_codes(class_weights[rows].toarray(), latent[rows])
                )
        else:
            self._initialize_codes(codes, blocks, graph, class_gram)
        solution = learn_codes(codes, class_weights, class_gram, graph, self.settings)
        if manifold is not None:
            manifold = align_manifold_encoder(manifold, class_weights, latent, codes, blocks)
        shared_latent = self.scratch.create_array(latent.shape, latent.dtype)  # readable by workers
        for rows in blocks:
            shared_latent[rows] = latent[rows]
        result = {"latent": shared_latent, "codewords": solution.codewords, "objective": solution.objective}
        return result | schema.encode_fields(manifold, schema.MESH_MANIFOLD_FIELDS)

    def _initialize_codes(
        self, codes: np.ndarray, blocks: list[slice], graph: Laplacian | None, class_gram: np.ndarray
    ) -> None:
        rng = self._create_rng(_RandomStream.CODES)
        if self.settings.literal:
            for rows in blocks:
                codes[rows] = 2 * rng.integers(2, size=codes[rows].shape) - 1
            return
        class_weights = self.training_set.class_weights
        class_bit_count = self.bits - 2 * self.split_count
        codewords = generate_codewords(class_gram, class_bit_count, rng)
        for rows in blocks:  # a bit on which a row's classes disagree starts at 0, and the graph decides it
            codes[rows, :class_bit_count] = np.sign(class_weights[rows] @ codewords)
        if self.split_count:
            sample = self.training_set.draw_sample(self.sample_size, self._create_rng(_RandomStream.SAMPLE))
            axes = fit_split_axes(self.pca_embeddings, *sample, self.split_count, rng)
            coordinates = project_rows(self.training_set.views, self.pca_embeddings, axes)
            write_split_bits(coordinates, class_weights, graph, codes[:, class_bit_count:])


def _load_arrays(result: StageResult) -> StageResult:
    """A resumed stage returns its arrays as scratch arrays."""
    return {key: value.array if isinstance(value, ScratchArray) else value for key, value in result.items()}
