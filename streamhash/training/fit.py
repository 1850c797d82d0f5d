"""Fit a model by the name of its method."""

from streamhash.core.metric import Metric, parse_metric
from streamhash.errors import InputError
from streamhash.models import schema
from streamhash.models.base import Model
from streamhash.models.loading import METHODS
from streamhash.readers.features import Features
from streamhash.readers.labels import LabelInput
from streamhash.runtime.executor import Client
from streamhash.training.arguments import DEFAULT_BITS
from streamhash.training.itq import fit_itq


def validate_method(method: str) -> str:
    if method not in METHODS:
        raise InputError(f"method must be one of {', '.join(METHODS)}, got {method!r}.")
    return method


def fit_model(
    features: Features,
    labels: LabelInput | None = None,
    method: str = "itq",
    bits: int | None = None,
    metric: str | None = None,
    seed: int = 0,
    *,
    class_vectors: object = None,
    client: Client | None = None,
) -> Model:
    """Fit `method`. Only MESH learns from `labels`, and its metric is always cosine.

    KSpH and MESH are imported on demand, because they load SciPy.
    """
    validate_method(method)
    metric = Metric.L2 if metric is None else parse_metric(metric)
    if class_vectors is not None and method != schema.MESH:
        raise InputError(f"class_vectors requires method='mesh', got method={method!r}.")
    if method == schema.ITQ:
        return fit_itq(features, bits, metric, seed, client=client)
    bits = DEFAULT_BITS if bits is None else bits
    if method == schema.KSPH:
        from streamhash.training.ksph.fit import fit_ksph

        return fit_ksph(features, bits, seed, metric=metric, client=client)
    from streamhash.training.mesh.fit import fit_mesh

    return fit_mesh(features, labels, class_vectors, bits, seed, client=client)
