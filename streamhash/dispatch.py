"""The public `build`, which accepts both features and photos and therefore sits above `api` and `photos`."""

from collections.abc import Mapping
from typing import cast

from streamhash.api.arguments import ColumnsArgument, Ids, JsonValue, LabelsArgument, PathArgument
from streamhash.api.build import build_index
from streamhash.api.index import Index
from streamhash.errors import InputError
from streamhash.models.base import Model
from streamhash.photos.walk import is_photo_input
from streamhash.readers.features import Features
from streamhash.runtime.executor import Client


def build(
    path: PathArgument,
    features: Features,
    ids: Ids | None = None,
    labels: LabelsArgument | None = None,
    method: str = "itq",
    bits: int | None = None,
    metric: str | None = None,
    seed: int = 0,
    *,
    columns: ColumnsArgument | None = None,
    model: Model | PathArgument | None = None,
    class_vectors: object = None,
    codes_only: bool = False,
    vector_bits: int | None = None,
    sample_queries: Features | None = None,
    settings: Mapping[str, JsonValue] | None = None,
    client: Client | None = None,
) -> Index:
    """Fit a model (unless `model` is given), create an index at `path`, and add `features` to it.

    `features` is an array, a table or a file, or a directory or archives of photos. A table's other columns
    are kept; `columns` adds more, names the ones to keep, or is False to keep none. `metric` is "l2",
    "cosine" or "ip"; the default is "l2" for features and "cosine" for photos. Invalid input leaves nothing
    behind, and after an interruption the same call resumes.
    """
    if not is_photo_input(features):
        return build_index(
            path,
            features,
            ids,
            labels,
            method,
            bits,
            metric,
            seed,
            columns=columns,
            model=model,
            class_vectors=class_vectors,
            codes_only=codes_only,
            vector_bits=vector_bits,
            sample_queries=sample_queries,
            settings=settings,
            client=client,
        )
    feature_options = {
        "ids": ids,
        "labels": labels,
        "columns": columns,
        "model": model,
        "sample_queries": sample_queries,
        "settings": settings,
    }
    if names := [name for name, value in feature_options.items() if value is not None]:
        raise InputError(f"Omit {' and '.join(names)}: for photos, build derives them from the files.")
    from streamhash.photos.build import build_photos

    return build_photos(
        path,
        cast(PathArgument, features),
        method,
        bits,
        metric or "cosine",
        seed,
        class_vectors=class_vectors,
        codes_only=codes_only,
        vector_bits=vector_bits,
        client=client,
    )
