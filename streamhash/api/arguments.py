"""The types of public arguments, and the checks that several calls share."""

import os
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import TYPE_CHECKING, Literal

import numpy as np
from numpy.typing import ArrayLike

from streamhash.core.labels import Labels
from streamhash.errors import InputError
from streamhash.limits import MAX_BITS, validate_integer

if TYPE_CHECKING:
    import pyarrow.compute as pc

    from streamhash.readers.columns import ColumnInput

type PathArgument = str | os.PathLike[str]
type Id = int | str
type Ids = Id | Iterable[Id] | ArrayLike | os.PathLike[str]
type LabelsArgument = int | str | Labels | Iterable[object] | ArrayLike | os.PathLike[str]
type Filter = str | pc.Expression
type ColumnNames = str | Sequence[str]
type ColumnsArgument = ColumnInput | Sequence[str] | Literal[False]
type BitOrder = Literal["big", "little"]
type JsonValue = bool | int | float | str | Sequence[JsonValue] | Mapping[str, JsonValue] | None

ALL_COLUMNS = "*"
DEFAULT_RECALL = 0.95


def validate_recall(recall: float) -> float:
    is_number = type(recall) is float or (isinstance(recall, Real) and not isinstance(recall, bool))
    if not (is_number and 0 < recall <= 1):
        raise InputError(f"recall must be above 0 and at most 1, such as 0.95, got {recall!r}.")
    return float(recall)


def validate_radius(radius: int, bit_count: int) -> int:
    return min(validate_integer("radius", radius, 0, MAX_BITS), bit_count)


def resolve_class_names(labels: LabelsArgument) -> frozenset[str]:
    """Return one or several classes as text, because a command line cannot tell 3 from "3"."""
    if hasattr(labels, "shape"):
        labels = np.ravel(labels).tolist()  # type: ignore[arg-type]
    is_collection = isinstance(labels, Iterable) and not isinstance(labels, str | bytes)
    classes = tuple(labels) if is_collection else (labels,)  # type: ignore[arg-type]
    if not set(map(type, classes)) <= {int, str}:
        classes = Labels.from_rows([classes], "labels", maybe_matrix=False).classes
    return frozenset(map(str, classes))


def resolve_column_names(columns: ColumnNames | None, stored_names: Sequence[str]) -> tuple[str, ...]:
    """Return the distinct requested names. `id` is dropped, since every result has the ids."""
    if columns is None:
        return ()
    if isinstance(columns, str):
        columns = [columns]
    elif not isinstance(columns, Iterable):
        raise InputError(f"columns must be a name, a list of names or '*', got {columns!r}.")
    names: list[str] = []
    for name in columns:
        if name == ALL_COLUMNS:
            names += stored_names
        elif name in stored_names:
            names.append(name)
        elif name != "id":
            valid_names = (
                f"Valid columns: {', '.join(stored_names)}." if stored_names else "The index has none."
            )
            raise InputError(f"columns: unknown column {name!r}. {valid_names}")
    return tuple(dict.fromkeys(names))
