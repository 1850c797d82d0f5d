"""The settings of a MESH fit."""

from dataclasses import dataclass, replace
from math import inf
from numbers import Real
from typing import Any, Self

from streamhash.errors import InputError
from streamhash.limits import MAX_BITS, validate_integer
from streamhash.models.anchors import validate_kernel

_MAX_NEIGHBORS = 256
_MAX_ANCHORS = 8192
_MAX_ITERATIONS = 1000


@dataclass(frozen=True, kw_only=True)
class MeshSettings:
    """A setting that is None is derived from the data."""

    neighbours: int = 10  # of each row in the graph; 0 omits the graph
    splits: int | None = None  # hyperplanes through each class, of two bits each; by default one per 16 bits
    alpha: float = 0.5  # Eq. 8: the weight that ties the codes to the graph embedding
    beta: float = 0.1  # Eq. 8: the weight that ties the codes to their classes
    shrinkage: float = 1e-3  # lambda of Eq. 8
    iterations: int = 10
    kernel: str | None = None  # "rbf", "linear" or "chi2"
    bandwidth: float | None = None  # as a multiple of the mean (squared) distance between rows
    ridge: float | None = None  # theta of Eq. 19
    anchors: int | None = None
    literal: bool = False  # random initialization, unscaled terms, and Eqs. 20 and 21 as published

    def __post_init__(self) -> None:
        validate_integer("neighbours", self.neighbours, 0, _MAX_NEIGHBORS)
        validate_integer("iterations", self.iterations, 1, _MAX_ITERATIONS)
        validate_integer("splits", self.splits or 0, 0, MAX_BITS)
        if self.anchors is not None:
            validate_integer("anchors", self.anchors, 2, _MAX_ANCHORS)
        if self.kernel is not None:
            validate_kernel(self.kernel)
        for name in ("alpha", "beta", "shrinkage", "bandwidth", "ridge"):
            value = getattr(self, name)
            is_derived = value is None and name in ("bandwidth", "ridge")
            if not is_derived and not (isinstance(value, Real) and 0 < float(value) < inf):
                raise InputError(f"{name} must be a number above 0, got {value!r}.")

    @classmethod
    def paper(cls, **changes: Any) -> Self:
        """Return the settings of the published method, with any `changes`."""
        published = cls(
            alpha=1e-4, beta=1.0, kernel="rbf", bandwidth=1.0, ridge=1.0, anchors=1000, literal=True
        )
        return replace(published, **changes)
