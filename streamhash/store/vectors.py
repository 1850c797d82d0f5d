"""The dtypes in which vectors are stored. Every conversion here is lossless."""

from collections.abc import Iterable
from math import frexp, ldexp, sqrt

import numpy as np

from streamhash.core.source import get_bfloat16, is_bfloat16
from streamhash.models.base import Model
from streamhash.store.schema import QUANTIZED, SCALED_INT16

# For each dtype, the dtypes narrower than float32 that represent all of its values, narrowest first.
_EXACT_SUPERSETS = {
    "uint8": ("uint8", "int16", "uint16", "float16", "bfloat16"),
    "int8": ("int8", "int16", "float16", "bfloat16"),
    "uint16": ("uint16",),
    "int16": ("int16",),
    "float16": ("float16",),
    "bfloat16": ("bfloat16",),
    "float32": (),
    SCALED_INT16: (),
    QUANTIZED: (QUANTIZED,),  # an index that has it has no other
}


def get_numpy_dtype(name: str) -> np.dtype:
    return get_bfloat16() if name == "bfloat16" else np.dtype(np.uint8 if name == QUANTIZED else name)


def find_common_dtype(names: Iterable[str]) -> str:
    """Return the narrowest dtype that represents every value of each of `names`."""
    first, *others = (_EXACT_SUPERSETS[name] for name in names)
    return next((name for name in first if all(name in supersets for supersets in others)), "float32")


def narrow_vectors(vectors: np.ndarray) -> np.ndarray:
    """Return float32 vectors as uint8 if that changes no bit of their values, as with SIFT descriptors."""
    if vectors.dtype != np.float32:
        return vectors
    for rows in (vectors[:1], vectors):  # the first row rejects most inputs cheaply
        with np.errstate(invalid="ignore"):  # a value out of range fails the comparison
            narrowed = rows.astype(np.uint8)
        if not np.array_equal(narrowed.astype(np.float32).view(np.uint32), rows.view(np.uint32)):
            return vectors
    return narrowed


def to_section_dtype(vectors: np.ndarray) -> np.ndarray:
    """View bfloat16 as uint16, since a section has a built-in NumPy dtype."""
    return vectors.view(np.uint16) if is_bfloat16(vectors.dtype) else vectors


def compute_format_1_origin(model: Model) -> np.ndarray:
    """Return the zero point of format 1's int16 vectors: the model's mean, rounded to a power of two."""
    step = ldexp(0.5, frexp(model.rms_radius / sqrt(model.vector_dimension))[1])
    return (np.rint(model.mean.astype(np.float64) / step) * step).astype(np.float32)
