"""Search and deduplicate millions of images, by image or by text, in an index that stays on disk."""

from importlib import import_module
from typing import TYPE_CHECKING

from streamhash.errors import (
    DamageError,
    InputError,
    LockedError,
    StorageError,
    StreamhashError,
    UnknownIdError,
)
from streamhash.runtime.threads import fork_lock

# Public names load on first use, so that a search never imports the trainers.
_MODULE_BY_NAME = {
    "Encoder": "photos.encoder",
    "Hits": "search.results",
    "Index": "api.index",
    "MeshSettings": "training.mesh.settings",
    "Model": "models.base",
    "Writer": "api.writer",
    "bits_page": "photos.pages",
    "build": "dispatch",
    "build_photos": "photos.build",
    "compare": "evaluation.compare",
    "create": "api.lifecycle",
    "duplicates_page": "photos.pages",
    "embed": "photos.queries",
    "evaluate": "evaluation.evaluate",
    "explain_bits": "api.explain",
    "export": "api.export",
    "fit_itq": "training.itq",
    "fit_ksph": "training.ksph.fit",
    "fit_mesh": "training.mesh.fit",
    "ingest": "api.ingest",
    "knn_graph": "api.graph",
    "plan_deduplication": "api.plan",
    "find_photo_copies": "photos.copies",
    "load_encoder": "photos.encoding.loading",
    "load_model": "models.loading",
    "memory_limit": "runtime.memory",
    "open": "api.lifecycle",
    "refit": "api.refit",
    "search_page": "photos.pages",
    "skipped_photos": "photos.sync",
    "sync": "photos.sync",
}
__all__ = ["DamageError", "InputError", "LockedError", "StorageError", "StreamhashError", "UnknownIdError"]
__all__ += list(_MODULE_BY_NAME)

if TYPE_CHECKING:
    from streamhash.api.explain import explain_bits as explain_bits
    from streamhash.api.export import export as export
    from streamhash.api.graph import knn_graph as knn_graph
    from streamhash.api.index import Index as Index
    from streamhash.api.ingest import ingest as ingest
    from streamhash.api.lifecycle import create as create
    from streamhash.api.lifecycle import open as open
    from streamhash.api.plan import plan_deduplication as plan_deduplication
    from streamhash.api.refit import refit as refit
    from streamhash.api.writer import Writer as Writer
    from streamhash.dispatch import build as build
    from streamhash.evaluation.compare import compare as compare
    from streamhash.evaluation.evaluate import evaluate as evaluate
    from streamhash.models.base import Model as Model
    from streamhash.models.loading import load_model as load_model
    from streamhash.photos.build import build_photos as build_photos
    from streamhash.photos.copies import find_photo_copies as find_photo_copies
    from streamhash.photos.encoder import Encoder as Encoder
    from streamhash.photos.encoding.loading import load_encoder as load_encoder
    from streamhash.photos.pages import bits_page as bits_page
    from streamhash.photos.pages import duplicates_page as duplicates_page
    from streamhash.photos.pages import search_page as search_page
    from streamhash.photos.queries import embed as embed
    from streamhash.photos.sync import skipped_photos as skipped_photos
    from streamhash.photos.sync import sync as sync
    from streamhash.runtime.memory import memory_limit as memory_limit
    from streamhash.search.results import Hits as Hits
    from streamhash.training.itq import fit_itq as fit_itq
    from streamhash.training.ksph.fit import fit_ksph as fit_ksph
    from streamhash.training.mesh.fit import fit_mesh as fit_mesh
    from streamhash.training.mesh.settings import MeshSettings as MeshSettings
else:

    def __getattr__(name: str) -> object:
        if name not in _MODULE_BY_NAME:
            raise AttributeError(f"module 'streamhash' has no attribute {name!r}")
        with fork_lock:
            globals()[name] = getattr(import_module(f"streamhash.{_MODULE_BY_NAME[name]}"), name)
        return globals()[name]


def __dir__() -> list[str]:
    return sorted(__all__)
