"""Build an index from a directory of photos, tar shards or Parquet files."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path

import numpy as np

from streamhash.api.index import Index
from streamhash.api.lifecycle import create
from streamhash.core.columns import TableColumns
from streamhash.core.metric import parse_metric
from streamhash.errors import InputError
from streamhash.indexing.commit import MAX_VECTOR_BITS
from streamhash.io import disk
from streamhash.limits import MAX_BITS, validate_integer
from streamhash.models.loading import METHODS
from streamhash.photos.catalog import (
    BuildOptions,
    FileCatalog,
    PhotoSettings,
    create_user_metadata,
    open_catalog,
)
from streamhash.photos.encoder import DEFAULT_ENCODER, DEFAULT_TEXT_ENCODER, Encoder, EncoderChoice
from streamhash.photos.encoding.loading import load_encoder
from streamhash.photos.encoding.pipeline import encode_texts
from streamhash.photos.plan import SyncPlan, plan_sync
from streamhash.photos.rows import CAPTION_COLUMN, PhotoWriter, add_class_labels
from streamhash.photos.sync import finish_update
from streamhash.photos.update import IndexUpdate
from streamhash.photos.walk import (
    PHOTO_SUFFIXES,
    convert_name_to_words,
    detect_suffixes,
    get_directory_labels,
    resolve_path,
)
from streamhash.runtime.executor import Client, check_workers_can_read, use_client
from streamhash.store.manifest import MANIFEST_NAME, validate_new_index_path
from streamhash.store.schema import PHOTOS_KEY
from streamhash.training.fit import fit_model


def build_photos(
    path: str | os.PathLike[str],
    folder: str | os.PathLike[str],
    method: str = "itq",
    bits: int | None = None,
    metric: str = "cosine",
    seed: int = 0,
    *,
    encoder: EncoderChoice | None = None,
    text_encoder: EncoderChoice | None = None,
    class_vectors: object = None,
    codes_only: bool = False,
    vector_bits: int | None = None,
    device: str = "auto",
    client: Client | None = None,
) -> Index:
    """Index the photos in `folder`: a directory, or a path or glob of tar shards or Parquet files.

    `encoder` is a Hub name, a directory or an `Encoder`. With `method="mesh"`, `text_encoder` encodes the
    captions. Each skipped photo is logged as a warning, and `skipped_photos` lists them again.

    The index is searchable from its first photos on, except with MESH, `codes_only` or `vector_bits`, which
    need all features first. After an interruption, the same call encodes only the remaining photos.
    """
    target = Path(os.path.realpath(os.path.expanduser(path)))
    root = resolve_path(folder)
    options: BuildOptions = {"method": method, "bits": bits, "metric": metric, "seed": seed}
    options = _validate_options(options, text_encoder, class_vectors, codes_only, vector_bits)
    is_mesh = method == "mesh"
    is_staged = is_mesh or codes_only or vector_bits is not None
    staging_directory = target.with_name(f".{target.name}.encoding")
    features_path = staging_directory / "features" if is_staged else target
    index = _open_unfinished_build(features_path, target)

    suffixes = detect_suffixes(root) or PHOTO_SUFFIXES
    settings: PhotoSettings = {
        "folder": root,
        "encoder": Encoder().record(),
        "text_encoder": None,
        "container_suffix": None if suffixes == PHOTO_SUFFIXES else suffixes[0],
        "has_columns": True,
        "pending_build": options,
    }
    catalog = FileCatalog(has_containers=bool(settings["container_suffix"]))
    plan = plan_sync(catalog, settings, root, with_captions=is_mesh)
    _check_library(plan, is_mesh)
    image_encoder = load_encoder(encoder or DEFAULT_ENCODER, device=device)
    settings["encoder"] = image_encoder.record()
    sentence_encoder = load_encoder(text_encoder or DEFAULT_TEXT_ENCODER, device=device) if is_mesh else None
    if sentence_encoder is not None:
        encode_texts(["a check that the encoder accepts text"], sentence_encoder)

    def create_index(dimension: int) -> Index:
        return create(
            features_path, dimension=dimension, metric=metric, settings=create_user_metadata(settings)
        )

    with use_client(client), closing(PhotoWriter(settings, catalog, create_index=create_index)) as writer:
        check_workers_can_read(plan.base_directory, "the photos")
        if index is not None:
            writer.open(index, index.writer())
            stored_settings, writer.catalog = open_catalog(index.path, index.refresh().user_metadata)
            _check_same_build(index.path, stored_settings, settings)
            plan = plan_sync(writer.catalog, settings, root, with_captions=is_mesh)
        update = IndexUpdate(writer, plan, lambda: image_encoder, with_captions=is_mesh)
        update.run(allow_mass_removal=False)
        writer.close()
        if writer.index is None:
            photo_id, reason = next(iter(update.skipped.items()), (root, "without images"))
            raise InputError(
                f"None of the {len(plan.changed):,} files under {root} could be decoded as a photo. "
                f"For example, {photo_id} is {reason}."
            )
        if is_staged:
            _convert_staged_index(
                writer.index,
                target,
                sentence_encoder,
                class_vectors,
                codes_only=codes_only,
                vector_bits=vector_bits,
            )
            shutil.rmtree(staging_directory)
        index = Index(target) if is_staged else writer.index
        finish_update(index, lambda: image_encoder)
    return index


def select_mesh_classes(labels: list[list[str]]) -> list[list[str]]:
    """Return each photo's innermost directory, because "animals" would otherwise dominate "birds".

    A name that also occurs as an outer directory gets a slash: "animals/" is the photos directly inside.
    """
    outer_names = {name for names in labels for name in names[:-1]}
    return [[f"{name}/" if name in outer_names else name for name in names[-1:]] for names in labels]


def _validate_options(
    options: BuildOptions,
    text_encoder: object,
    class_vectors: object,
    codes_only: bool,
    vector_bits: int | None,
) -> BuildOptions:
    """Reject now what would otherwise fail after hours of encoding. Returns JSON values."""
    method, bits = options["method"], options["bits"]
    if method not in METHODS:
        raise InputError(f"method must be one of {', '.join(METHODS)}, got {method!r}.")
    if method != "mesh" and (text_encoder is not None or class_vectors is not None):
        raise InputError(f"text_encoder and class_vectors need method='mesh', got method={method!r}.")
    if vector_bits is not None:
        validate_integer("vector_bits", vector_bits, 1, MAX_VECTOR_BITS)
        if codes_only:
            raise InputError("codes_only stores no vectors, so omit vector_bits.")
        if method == "mesh":
            raise InputError("method='mesh' stores unquantized vectors. Omit vector_bits.")
    return {
        "method": method,
        "bits": None if bits is None else validate_integer("bits", bits, 1, MAX_BITS),
        "metric": str(parse_metric(options["metric"])),
        "seed": validate_integer("seed", options["seed"], 0, 2**63 - 1),
    }


def _open_unfinished_build(features_path: Path, target: Path) -> Index | None:
    """Return the index of an interrupted build, if any. Otherwise `target` must be available."""
    index = Index(features_path) if (features_path / MANIFEST_NAME).exists() else None
    if index is not None and not index.user_metadata.get(PHOTOS_KEY, {}).get("pending_build"):
        raise InputError(f"{target} already exists. Choose a new path, or update the index with `sync`.")
    if index is None or features_path != target:
        validate_new_index_path(target)
    if features_path != target and (target.is_mount() or (target.is_dir() and any(target.iterdir()))):
        raise InputError(
            f"{target} already exists, and this build renames a directory to it. Choose a new path."
        )
    return index


def _check_same_build(path: Path, stored: PhotoSettings, requested: PhotoSettings) -> None:
    """The model is fitted last, so its options may change. The library, encoder and metric may not."""
    stored_options, requested_options = stored.get("pending_build"), requested.get("pending_build")
    stored_metric = stored_options and stored_options["metric"]
    is_same_metric = requested_options is not None and stored_metric == requested_options["metric"]
    if not is_same_metric or (stored["folder"], stored["encoder"]) != (
        requested["folder"],
        requested["encoder"],
    ):
        raise InputError(
            f"{path} has an unfinished build of {stored['folder']} with the encoder "
            f"{stored['encoder']['name']} and metric={stored_metric!r}. Run that again, or remove it."
        )


def _check_library(plan: SyncPlan, is_mesh: bool) -> None:
    if not plan.changed:
        raise InputError(
            f"{plan.root} has no readable tar shards, Parquet images or files that end in "
            f"{', '.join(PHOTO_SUFFIXES)}."
        )
    if is_mesh and not plan.has_containers:
        directories = {os.path.dirname(path) for path in plan.changed} - {plan.base_directory}
        classes = select_mesh_classes(_list_directory_labels(directories, plan.base_directory))
        if len({name for names in classes for name in names}) < 2:
            raise InputError(f"MESH learns from labels. Sort {plan.root} into two or more subdirectories.")


def _list_directory_labels(directories: Iterable[str], base_directory: str) -> list[list[str]]:
    return [get_directory_labels(directory, base_directory) for directory in directories]


def _convert_staged_index(
    staged: Index,
    target: Path,
    sentence_encoder: Encoder | None,
    class_vectors: object,
    *,
    codes_only: bool,
    vector_bits: int | None,
) -> None:
    """Fit the model on the image features in `staged`, and publish the final index by a rename."""
    settings, catalog = open_catalog(staged.path, staged.user_metadata)
    options = settings.get("pending_build")
    assert options is not None
    view_paths, labels = _export_views(staged, settings, sentence_encoder)
    classes = None
    if sentence_encoder is not None:
        classes = labels if settings.get("container_suffix") else select_mesh_classes(labels)
        if class_vectors is None:
            names = sorted({name for names in classes for name in names})
            class_vectors = encode_texts([convert_name_to_words(name) for name in names], sentence_encoder)
        labels = add_class_labels(labels, (name for names in classes for name in names))
        settings["text_encoder"] = sentence_encoder.record()
    features = view_paths if sentence_encoder else view_paths["image"]
    model = fit_model(features, classes, class_vectors=class_vectors, **options)

    output_path = staged.path.with_name("index")
    if output_path.exists():
        shutil.rmtree(output_path)
    output = create(output_path, model, codes_only=codes_only, vector_bits=vector_bits)
    settings["pending_build"] = None
    with output.writer() as writer:
        start = 0
        for batch in staged.iter_rows():
            rows = slice(start, start := start + len(batch))
            views = {name: np.load(path, mmap_mode="r")[rows] for name, path in view_paths.items()}
            columns = TableColumns(batch.read_column_table())
            writer.add(
                views if sentence_encoder else views["image"], batch.ids, labels[rows], columns=columns
            )
        writer.commit(settings=create_user_metadata(settings, catalog.copy_to(output_path)))
    disk.rename_file(output_path, target)
    disk.sync_file(target.parent)


def _export_views(
    staged: Index, settings: PhotoSettings, sentence_encoder: Encoder | None
) -> tuple[dict[str, Path], list[list[str]]]:
    """Write each view's features to a .npy file. Returns their paths and the labels of each row."""
    view_paths: dict[str, Path] = {}
    labels: list[list[str]] = []
    for batch in staged.iter_rows(columns=CAPTION_COLUMN if sentence_encoder else None):
        if settings.get("container_suffix"):
            labels += [list(map(str, names)) for names in batch.labels]
        else:  # stored labels have no order, and MESH needs the innermost
            labels += _list_directory_labels(map(os.path.dirname, batch.ids), settings["base_directory"])
        views = {"image": np.asarray(batch.vectors)}
        if sentence_encoder is not None:
            views["text"] = encode_texts(batch.columns[CAPTION_COLUMN].tolist(), sentence_encoder)
        for name, features in views.items():
            path = staged.path.with_name(f"{name}.npy")
            # Plain writes, because a full disk under a memory mapping kills the process.
            with (
                disk.translate_os_errors("write", path),
                path.open("ab" if name in view_paths else "wb") as file,
            ):
                if name not in view_paths:
                    header = {
                        "descr": "<f4",
                        "fortran_order": False,
                        "shape": (len(staged), features.shape[1]),
                    }
                    np.lib.format.write_array_header_1_0(file, header)
                file.write(features.astype("<f4").data)
            view_paths[name] = path
    return view_paths, labels
