"""Every string that a model file stores.

A model file is a section file: arrays are sections, and other values are JSON under "settings". Each table
maps an attribute to its stored name. Attributes may be renamed; stored names may not. Fields marked as
optional are absent from format 1.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from streamhash.errors import InputError, StreamhashError
from streamhash.io.sections import SectionFile, write_sections

type State = dict[str, Any]  # stored name -> array or JSON value
type FieldNames = Mapping[str, str]  # attribute -> stored name

ITQ, KSPH, MESH = "itq", "ksph", "mesh"
RBF_KERNEL, LINEAR_KERNEL, CHI_SQUARED_KERNEL = "rbf", "linear", "chi2"
NO_TRANSFORM, SQUARE_ROOT_TRANSFORM, CLIP_TRANSFORM = "none", "root", "clip"

_METHOD_KEY, _SETTINGS_KEY = "method", "settings"
_STATISTICS_FIELDS = {"mean": "centre", "rms_radius": "spread"}
_SINGLE_VIEW_FIELDS = {"view": "view", "metric": "metric", **_STATISTICS_FIELDS}

KERNEL_FIELDS = {"kind": "kind", "anchors": "anchors", "bandwidth": "bandwidth"}
ITQ_FIELDS = {**_SINGLE_VIEW_FIELDS, "projection": "projection"}

KSPH_FIELDS = {
    **_SINGLE_VIEW_FIELDS,
    "atoms": "atoms",
    "neighbor_weights": "neighbour_map",
    "neighbor_intercept": "neighbour_mean",
    "graph_weight": "graph_weight",
    "penalty": "penalty",
    "active": "active",
    "tie_tolerance": "close_call",
    "objective": "objective",
}
KSPH_EMBEDDING_FIELDS = {"mean": "mean", "basis": "basis", "transform": "transform"}  # transform is optional

MESH_FIELDS = {"literal": "literal", "objective": "objective", **_STATISTICS_FIELDS}
MESH_VIEW_NAMES = "views"
MESH_VIEW_PREFIX = "view{index}."
MESH_VIEW_FIELDS = {
    "weights": "weights",
    "intercept": "intercept",
    "ridge": "ridge",
    "inverse_temperature": "sharpness",
}
MESH_FEATURE_MAP_FIELDS = {"transform": "shaping", "origin": "origin", "scales": "scales"}
MESH_PCA_FIELDS = {"mean": "mean", "axes": "axes"}
MESH_CLASS_FIELDS = {
    "names": "classes.names",
    "split_count": "classes.splits",
    "codewords": "classes.words",
    "priors": "classes.priors",
    "basis": "classes.places",
    "embeddings": "classes.meanings",
    "vector_mean": "classes.mean",
    "vector_axes": "classes.axes",
}
MESH_ZERO_SHOT_FIELDS = {  # optional as a whole
    "vectors": "zero_shot.vectors",
    "novelty_radius": "zero_shot.novelty_radius",
    "aligned_view": "zero_shot.aligned_view",
}
MESH_MANIFOLD_FIELDS = {  # optional as a whole
    "weight": "manifold.weight",
    "class_coordinates": "manifold.class_coordinates",
    "mean": "manifold.mean",
    "axes": "manifold.axes",
    "rotation": "manifold.rotation",
}


class Serializable(Protocol):
    @property
    def method(self) -> str: ...

    def to_state(self) -> State: ...


def encode_fields(instance: object | None, fields: FieldNames, prefix: str = "") -> State:
    """Return the attributes of `instance` under their stored names. None has no entries."""
    if instance is None:
        return {}
    return {prefix + stored_name: getattr(instance, name) for name, stored_name in fields.items()}


def decode_fields(state: State, fields: FieldNames, prefix: str = "") -> dict[str, Any]:
    """Return constructor arguments for those of `fields` that `state` has."""
    return {
        name: state[prefix + stored_name]
        for name, stored_name in fields.items()
        if prefix + stored_name in state
    }


def write_model(model: Serializable, path: Path) -> str:
    """Write a new file and return its digest, which is the same for equal models."""
    state = model.to_state()
    arrays = {name: value for name, value in state.items() if isinstance(value, np.ndarray)}
    settings = {name: value for name, value in state.items() if name not in arrays}
    return write_sections(path, arrays, {_METHOD_KEY: model.method, _SETTINGS_KEY: settings})


def read_method(file: SectionFile) -> str | None:
    """Return the method of a model file, or None for a section file of another type."""
    return file.meta.get(_METHOD_KEY)


def check_replaceable(path: Path) -> None:
    """Raise InputError if `path` exists and is neither empty nor a model file."""
    if not path.exists() or (path.is_file() and not path.stat().st_size):
        return
    message = f"{path} exists and is not a model, so it is not overwritten. Choose another path."
    try:
        method = read_method(SectionFile(path))
    except StreamhashError as error:
        raise InputError(message) from error
    if method is None:
        raise InputError(message)


def read_state(file: SectionFile) -> State:
    """Copy the state out of a model file, so that the model outlives the mapping."""
    return file.meta[_SETTINGS_KEY] | {name: file.read_array(name).copy() for name in file.section_names}
