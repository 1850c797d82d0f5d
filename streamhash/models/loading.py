"""Load a model from its file."""

import os
from pathlib import Path

from streamhash.errors import InputError
from streamhash.io.sections import SectionFile
from streamhash.models import schema
from streamhash.models.base import Model
from streamhash.models.itq import ItqModel
from streamhash.runtime.threads import fork_lock

METHODS = (schema.ITQ, schema.KSPH, schema.MESH)


def read_model(file: SectionFile) -> Model:
    """Decode an open model file. Only the module of its method is imported."""
    model_type: type[Model]
    with fork_lock:
        match schema.read_method(file):
            case schema.ITQ:
                model_type = ItqModel
            case schema.KSPH:
                from streamhash.models.ksph import KsphModel as model_type
            case schema.MESH:
                from streamhash.models.mesh.model import MeshModel as model_type
            case _:
                raise InputError(f"{file.path} is not a model file. Pass a file that model.save() wrote.")
    return model_type.from_state(schema.read_state(file))


def load_model(path: str | os.PathLike[str]) -> Model:
    """Load a model that `model.save` or `streamhash fit` wrote."""
    path = Path(path).expanduser()
    if not path.is_file():
        raise InputError(f"There is no model file at {path}. Check the path.")
    file = SectionFile(path)
    file.verify_all_pages()
    return read_model(file)
