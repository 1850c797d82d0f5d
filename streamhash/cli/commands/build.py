"""Commands that read features or photos: build, create, add, sync, fit and ingest."""

import os
from typing import TYPE_CHECKING, Any, TypeGuard

import click

import streamhash
from streamhash.cli import options
from streamhash.cli.arguments import FeaturePaths, parse_feature_arguments
from streamhash.cli.options import drop_unset, reject_options, warn_no_effect
from streamhash.cli.output import Printer, print_diagnostic
from streamhash.errors import InputError, StreamhashError
from streamhash.limits import MAX_BITS, MAX_DIMENSION

if TYPE_CHECKING:
    from streamhash.api.arguments import BitOrder
    from streamhash.api.index import Index
    from streamhash.models.base import Model
    from streamhash.runtime.executor import Client

_features_argument = click.argument("inputs", metavar="FEATURES...", nargs=-1, required=True)
_row_metadata_options = options.combine_options(
    options.ids_option,
    options.label_options,
    click.option("--columns", metavar="FILE", help="A table of more columns. One with ids is joined by id."),
    click.option("--no-columns", is_flag=True, help="Keep none of the input's other columns."),
)


def _is_photo_input(features: FeaturePaths) -> TypeGuard[str]:
    from streamhash.photos.walk import has_photo_suffix, is_photo_input

    if isinstance(features, list) and all(
        path.endswith(".tar") or has_photo_suffix(path) for path in features
    ):
        raise click.UsageError(
            "Pass photos or tar shards as one directory or one quoted glob, such as 'shards/*.tar'."
        )
    return is_photo_input(features)


def _pop_row_metadata(parameters: dict[str, Any]) -> dict[str, Any]:
    """Remove the values of `_row_metadata_options` from `parameters`, and return them."""
    return {name: parameters.pop(name) for name in ("ids", "labels", "class_names", "columns", "no_columns")}


def _resolve_row_metadata(
    features: FeaturePaths,
    ids: str | None,
    labels: str | None,
    class_names: str | None,
    columns: str | None,
    no_columns: bool,
) -> dict[str, Any]:
    """Return the `ids`, `labels` and `columns` arguments of the API."""
    if no_columns:
        reject_options("with --no-columns", columns=columns)
    arguments = drop_unset(ids=ids, labels=labels, columns=False if no_columns else columns)
    if class_names is not None:
        from streamhash.readers.labels import read_feature_labels

        arguments["labels"] = read_feature_labels(features, ids, labels, class_names)
    return arguments


def _check_mesh_metric(method: str | None, metric: str | None) -> None:
    if method == "mesh" and metric not in (None, "cosine"):
        warn_no_effect("on MESH, whose metric is always cosine", metric=metric)


def _write_index_record(printer: Printer, path: str, index: Index) -> None:
    printer.write_record({"index": path, "rows": len(index), "bits": index.bits})


@click.command(short_help="Build an index from features, codes or photos.")
@options.index_argument
@_features_argument
@_row_metadata_options
@options.metric_option
@options.training_options
@options.class_vectors_option
@click.option("--model", metavar="FILE", help="Encode with this model from `fit`, instead of fitting one.")
@options.vector_bits_option
@click.option("--codes-only", is_flag=True, help="Store no vectors: smallest, but ranked by code alone.")
@options.sample_queries_option
@options.codes_options
@options.encoder_options
@options.resource_options
def build(
    path: str,
    inputs: tuple[str, ...],
    codes: bool,
    bit_order: BitOrder,
    client: Client | None,
    printer: Printer,
    **parameters: Any,
) -> None:
    """Fit a model to FEATURES, encode them, and write the directory INDEX.

    FEATURES is a zarr store, an array or table file (NumPy, Parquet, Arrow, HDF5, CSV and others), a
    directory or glob of those, a directory of photos, or WebDataset shards. FILE:NAME selects an array
    or column of a file. A table's other columns are kept. After an interruption, the same command resumes.

    \b
      streamhash build photos.idx ~/Pictures
      streamhash build shop.idx products.parquet --metric cosine
      streamhash build photos.idx 'parts/*.npy' --ids paths.txt --columns metadata.csv
      streamhash build wiki.idx image=a.npy text=b.npy --labels labels.csv --method mesh
    """
    features = parse_feature_arguments(inputs)
    options.check_bit_order(codes, bit_order)
    _check_mesh_metric(parameters["method"], parameters["metric"])
    row_metadata = _pop_row_metadata(parameters)
    if _is_photo_input(features):
        reject_options(
            "to photos, whose ids, labels and columns come from the files",
            **row_metadata,
            model=parameters["model"],
            sample_queries=parameters["sample_queries"],
            codes=codes,
        )
        index = streamhash.build_photos(path, features, **drop_unset(**parameters), client=client)
    else:
        encoders = {name: parameters.pop(name) for name in ("encoder", "text_encoder")}
        reject_options("to features, only to photos", **encoders)
        warn_no_effect("on features, which need no encoder", device=parameters.pop("device"))
        arguments = _resolve_row_metadata(features, **row_metadata)
        if codes:
            from streamhash.api.build import build_codes

            warn_no_effect("with --codes, which has no vectors", codes_only=parameters.pop("codes_only"))
            bits = parameters.pop("bits")
            reject_options("to precomputed codes", **parameters)
            index = build_codes(path, features, **arguments, bits=bits, bit_order=bit_order, client=client)
        else:
            if parameters["model"] is not None:
                fit_options = {name: parameters[name] for name in ("method", "seed", "class_vectors")}
                reject_options("to a model that is already fitted", **fit_options)
            index = streamhash.build(path, features, **arguments, **drop_unset(**parameters), client=client)
    _write_index_record(printer, path, index)
    if index.has_vectors and parameters["method"] != "mesh" and (parameters["method"] or parameters["bits"]):
        print_diagnostic(
            "--method and --bits have no effect on a default search, which ranks by the stored vectors. "
            "They select the codes for --no-rescore, --codes, --radius and export."
        )


@click.command(short_help="Create an empty index.")
@options.index_argument
@click.option("--dimension", type=click.IntRange(1, MAX_DIMENSION), help="For vectors of this dimension.")
@options.metric_option
@options.vector_bits_option
@click.option("--model", metavar="FILE", help="For the features of this model from `fit`.")
@click.option("--bits", type=click.IntRange(1, MAX_BITS), help="For precomputed codes of this length.")
@options.format_option
def create(path: str, model: str | None, printer: Printer, **parameters: Any) -> None:
    """Create INDEX without rows, for `add` to fill. Pass one of --dimension, --model and --bits.

    \b
      streamhash create notes.idx --dimension 384 --metric cosine
    """
    if model is None and parameters["dimension"] is None and parameters["bits"] is None:
        raise click.UsageError("Pass one of --dimension, --model and --bits.")
    fitted_model = None if model is None else streamhash.load_model(model)
    _write_index_record(printer, path, streamhash.create(path, fitted_model, **drop_unset(**parameters)))


@click.command(short_help="Add rows to an index, or replace those with known ids.")
@options.index_argument
@_features_argument
@_row_metadata_options
@options.codes_options
@options.resource_options
def add(
    path: str,
    inputs: tuple[str, ...],
    codes: bool,
    bit_order: BitOrder,
    client: Client | None,
    printer: Printer,
    **row_metadata: Any,
) -> None:
    """Add FEATURES to INDEX. A row with a known id is replaced.

    After an interruption, the same command resumes and adds no row twice.

    \b
      streamhash add photos.idx today.npy --ids today.txt
    """
    from streamhash.api.build import add_codes, add_features

    features = parse_feature_arguments(inputs)
    options.check_bit_order(codes, bit_order)
    if _is_photo_input(features):
        raise click.UsageError("Put new photos in the indexed directory, and run `streamhash sync`.")
    arguments = _resolve_row_metadata(features, **row_metadata)
    if codes:
        index = add_codes(path, features, **arguments, bit_order=bit_order, client=client)
    else:
        index = add_features(path, features, **arguments, client=client)
    printer.write_record({"index": path, "rows": len(index)})


@click.command(short_help="Bring a photo index up to date with its directory.")
@options.index_argument
@click.argument("directory", required=False)
@click.option("--allow-mass-removal", is_flag=True, help="Proceed even if many photos are missing.")
@options.encoder_options
@options.resource_options
def sync(path: str, directory: str | None, printer: Printer, **parameters: Any) -> None:
    """Encode the new and changed photos of INDEX, follow the moved ones, and remove the missing ones.

    Pass DIRECTORY only if the whole library has moved. The photos themselves are never modified.
    """
    changes = streamhash.sync(path, directory, **drop_unset(**parameters))
    record = changes._asdict()
    printer.write_record(record if printer.format == "jsonl" else record | {"skipped": len(changes.skipped)})


@click.command(short_help="Fit a model and save it, without building an index.")
@click.argument("path", metavar="MODEL")
@_features_argument
@options.ids_option
@options.label_options
@options.training_options
@options.metric_option
@options.class_vectors_option
@click.option("--active", metavar="N", type=float, help="For KSpH: mean number of set bits per code.")
@click.option(
    "--kernel", type=click.Choice(["rbf", "linear", "chi2"]), help="For KSpH; chi2 is for histograms."
)
@options.resource_options
def fit(
    path: str,
    inputs: tuple[str, ...],
    ids: str | None,
    labels: str | None,
    class_names: str | None,
    method: str | None,
    active: float | None,
    kernel: str | None,
    printer: Printer,
    **parameters: Any,
) -> None:
    """Fit a model to FEATURES, and save it in the file MODEL for `build --model`.

    Only MESH uses labels. --ids is used only to join a table of labels.

    \b
      streamhash fit photos.model features.zarr --bits 256 --metric cosine
    """
    from streamhash.readers.labels import read_feature_labels
    from streamhash.training.fit import fit_model

    model_path = os.path.expanduser(path)
    _check_model_path(model_path)
    features = parse_feature_arguments(inputs)
    _check_mesh_metric(method, parameters["metric"])
    if method != "mesh":
        warn_no_effect("without --method mesh", ids=ids, labels=labels, class_names=class_names)
    elif labels is None:
        warn_no_effect("without --labels", ids=ids)
    model: Model
    if method == "ksph":
        reject_options("to KSpH", class_vectors=parameters["class_vectors"])
        model = streamhash.fit_ksph(features, **drop_unset(**parameters, active=active, kernel=kernel))
    else:
        reject_options("without --method ksph", active=active, kernel=kernel)
        has_labels = method == "mesh" and (labels or class_names)
        row_labels = read_feature_labels(features, ids, labels, class_names) if has_labels else None
        model = fit_model(features, row_labels, **drop_unset(**parameters, method=method))
    model.save(model_path)
    printer.write_record({"model": path, "method": model.method, "bits": model.bits, "metric": model.metric})


def _check_model_path(path: str) -> None:
    """Fail before the fit if `path` cannot be written, or holds anything other than a model."""
    if os.path.lexists(path):
        try:
            streamhash.load_model(path)
        except StreamhashError as error:
            raise InputError(
                f"{path} exists and is not a model, so it is not overwritten. The first argument is MODEL."
            ) from error
    if not os.path.isdir(os.path.dirname(path) or "."):
        raise InputError(f"The directory of {path} does not exist. Create it first.")


@click.command(short_help="Copy features to a zarr store that is chunked for fitting.")
@click.argument("store")
@_features_argument
@_row_metadata_options
@options.resource_options
def ingest(
    store: str, inputs: tuple[str, ...], client: Client | None, printer: Printer, **row_metadata: Any
) -> None:
    """Copy FEATURES, with their ids, labels and columns, to the new zarr store STORE.

    Every format can be read in place. A copy is faster when a slow format is fitted many times.

    \b
      streamhash ingest features.zarr embeddings.parquet
    """
    features = parse_feature_arguments(inputs)
    if isinstance(features, dict):
        raise click.UsageError("A store holds one view. Ingest each view separately.")
    source = streamhash.ingest(
        store, features, **_resolve_row_metadata(features, **row_metadata), client=client
    )
    printer.write_record({"store": store, "rows": source.row_count, "columns": source.dimension})
