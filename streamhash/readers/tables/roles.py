"""The one rule, for every format, that selects a table's vector, id and label columns from its schema."""

import re
import warnings
from collections import defaultdict
from fnmatch import fnmatchcase

import numpy as np
import pyarrow as pa

from streamhash.errors import InputError
from streamhash.readers.formats.table import (
    Table,
    get_column_type,
    is_list,
    is_number_list,
    is_string,
    is_unnamed,
)
from streamhash.readers.formats.text_layout import VECTOR_TEXT
from streamhash.readers.names import (
    DECLARED_ID_NAMES,
    GUESSED_ID_NAME,
    ID_NAMES,
    LABEL_NAMES,
    VECTOR_NAMES,
    choose_vector_name,
    find_name,
    is_id_name,
    is_label_name,
    normalize_name,
)

_KEY_SAMPLE_ROWS = 1 << 16
_MIN_DISTINCT_ROWS = 9  # in fewer rows, values are often distinct by chance
_NUMBERED_NAME = re.compile(r"(.*?)(\d+)\]?")
_ATTRIBUTE_WORDS = {
    *("score", "similarity", "distance", "confidence", "probability", "rank", "rating", "price", "width"),
    *(
        "height",
        "size",
        "year",
        "time",
        "timestamp",
        "index",
        "idx",
        "row",
        "fold",
        "split",
        "cluster",
    ),
}


def describe_names(names: list[str]) -> str:
    return ", ".join(names) if len(names) <= 12 else f"{', '.join(names[:6])} ... {', '.join(names[-3:])}"


def create_column_error(table: Table, problem: str, names: list[str] | None = None) -> InputError:
    choices = (
        describe_names(names or table.schema.names)
        if table.has_header
        else f"a number from 1 to {len(table.schema)}"
    )
    return InputError(
        f"{table.name} {problem}. Select a column as FILE:NAME, or pass table[NAME], with NAME one of: "
        f"{choices}."
    )


def select_columns(table: Table, selector: str) -> list[str]:
    """Resolve the NAME of FILE:NAME: a column, a pattern like f*, a range like f0..f7, or several of them."""
    names = table.schema.names

    def find_column(name: str) -> str:
        if (found := name if name in names else find_name(names, [normalize_name(name)])) is not None:
            return found
        if table.is_text and name.isdecimal() and 1 <= int(name) <= len(names):
            return names[int(name) - 1]
        raise create_column_error(table, f"has no column {name!r}")

    selected: list[str] = []
    for term in [selector] if selector in names else map(str.strip, selector.split(",")):
        if term not in names and ".." in term:
            first, last = (names.index(find_column(name)) for name in term.split("..", 1))
            selected += names[first : last + 1] or [find_column(term)]
        else:
            selected += [name for name in names if "*" in term and fnmatchcase(name, term)] or [
                find_column(term)
            ]
    return selected


def choose_vector_columns(table: Table, selector: str | None) -> list[str]:
    """Return one column of vectors, or the scalar columns that form them. Raise if it is ambiguous."""
    if selector is not None:
        return select_columns(table, selector)
    types = {
        field.name: field.type
        for field in table.schema
        if not (
            is_id_name(field.name)
            or is_label_name(field.name)
            or is_unnamed(field.name)
            or field.name == table.index_name
        )
    }
    scalars = [name for name in types if table.is_numeric(name)]
    series: dict[str, list[str]] = defaultdict(list)  # columns that differ only in a number, like f0, f1, f2
    for name in scalars:
        if match := _NUMBERED_NAME.fullmatch(name):
            series[match[1]].append(name)
    groups = [group for group in series.values() if len(group) > 1]
    vectors = [name for name in types if is_number_list(types[name])]
    others = types.keys() - set(scalars)
    vectors = vectors or [name for name in types if name in others and _may_contain_vectors(table, name)]
    if not vectors and not groups:  # a column of blobs or nested lists is a likelier vector than `width`
        vectors = [name for name in types if is_list(types[name]) or "binary" in str(types[name])]
        vectors = [name for name in vectors if get_column_type(types[name]) is None]
    if not vectors:
        return _choose_scalar_columns(table, scalars, groups)
    if name := choose_vector_name(vectors):
        return [name]
    alternatives = vectors + [f"{group[0]}..{group[-1]}" for group in groups if len(group) >= 4]
    if len(alternatives) == 1 and len(scalars) > max(2, table.open_vectors(vectors).shape[1]):
        alternatives.append(f"{scalars[0]}..{scalars[-1]}")  # the list may be a size or a bounding box
    if len(alternatives) > 1:
        raise create_column_error(table, "has several candidates for the features", alternatives)
    return vectors


def _may_contain_vectors(table: Table, name: str) -> bool:
    """A column that looks like vectors is selected even if it is unreadable, so that the error names it."""
    data_type = table.schema.field(name).type
    if normalize_name(name) in VECTOR_NAMES:
        return True
    cell = "".join(table.sample_strings(name)[:1]) if is_string(data_type) else ""
    return bool(
        VECTOR_TEXT.fullmatch(cell) or re.fullmatch(r"(-?\d*\.\d[-+\deE]*[,; ] *){3,}[-+.\deE]+", cell)
    )


def _choose_scalar_columns(table: Table, scalars: list[str], groups: list[list[str]]) -> list[str]:
    if not scalars:
        raise create_column_error(table, "has no column of vectors or numbers")
    largest = max(groups, key=len, default=[])
    if len(groups) == 1 and 2 * len(largest) > len(scalars):
        # Ordering by number makes every file and batch agree, whatever the order of its columns.
        scalars = sorted(largest, key=lambda name: int(re.findall(r"\d+", name)[-1]))
        if scalars != largest:
            warnings.warn(
                f"{table.name}: the feature columns are reordered as {describe_names(scalars)}. "
                "Queries passed as arrays must use that order.",
                stacklevel=2,
            )
        if table.has_header:
            return scalars
    grouped = {name for group in groups for name in group} if table.has_header else set()
    suspects = [
        name for name in scalars if name not in grouped and (grouped or _is_attribute(table, name, scalars))
    ]
    if suspects:
        features = largest if grouped else [name for name in scalars if name not in suspects]
        example = f"{features[0]}..{features[-1]}" if features else suspects[0]
        raise InputError(
            f"{table.name}: column {suspects[0]} could be a feature, or an id or other metadata. Select the "
            f"features, as in FILE:{example} or FILE:a,b,c, or pass table[[...]].to_numpy(). "
            f"The numeric columns are: {describe_names(scalars)}."
        )
    return scalars


def _is_attribute(table: Table, name: str, scalars: list[str]) -> bool:
    """Whether a numeric column is named like metadata, or has integers like an id's."""
    if normalize_name(name) in _ATTRIBUTE_WORDS or name.lower().endswith("score"):
        return True
    if table.row_count < _MIN_DISTINCT_ROWS or len(scalars) < 2 or name not in (scalars[0], scalars[-1]):
        return False
    cells = table.sample_strings(name)
    min_distinct_count = len(cells) if table.has_header else 2  # without names, it may also hold classes
    if len(set(cells)) < min_distinct_count or not all(map(str.isdecimal, cells)):
        return False
    is_counter = bool((np.diff(list(map(float, cells))) == 1).all())
    return is_counter or all(
        pa.types.is_floating(table.schema.field(other).type) for other in scalars if other != name
    )


def is_key(table: Table, name: str) -> bool:
    """Whether a column has a distinct integer or string in each of its first rows."""
    data_type = table.schema.field(name).type
    if not (is_string(data_type) or pa.types.is_integer(data_type) or data_type == pa.binary(16)):
        return False
    values = table.read_values(name, 0, _KEY_SAMPLE_ROWS).tolist()
    return len(set(values) - {None, ""}) == len(values)


def list_scalar_columns(table: Table) -> list[str]:
    return [field.name for field in table.schema if not is_list(field.type)]


def find_id_column(table: Table, vector_names: list[str]) -> str | None:
    """Return the column that holds the ids of a table of features."""
    names = [name for name in list_scalar_columns(table) if name not in vector_names]
    if (declared := find_name(names, (*DECLARED_ID_NAMES, GUESSED_ID_NAME))) is not None:
        return declared
    candidates = [find_name(names, [expected]) for expected in ID_NAMES]
    if table.index_name is not None:
        candidates.insert(len(candidates) if is_unnamed(table.index_name) else 0, table.index_name)
    first = table.schema[0]
    is_leading_key = not table.has_header or (
        table.is_text and len(vector_names) > 1 and is_string(first.type)
    )
    if is_leading_key and table.row_count > 1:
        candidates.append(first.name)
    return next(
        (name for name in candidates if name in names and not is_label_name(name) and is_key(table, name)),
        None,
    )


def choose_id_column(table: Table, selector: str | None) -> str:
    """Return the column that holds the ids of a file that was passed as ids."""
    if selector is not None:
        return select_columns(table, selector)[0]
    names = list_scalar_columns(table)
    named = [name for name in names if not is_unnamed(name)] or names
    if (name := find_name(names, ID_NAMES)) is not None:
        return name
    if table.index_name is not None and (table.index_name in named or not table.is_numeric(table.index_name)):
        return table.index_name
    if len(named) == 1 or (table.is_text and is_key(table, named[0])):
        return named[0]
    raise create_column_error(table, "has several candidates for the ids")


def find_label_column(table: Table, vector_names: list[str]) -> str | None:
    """Return the column that holds the labels of a table of features. Fractions are not classes."""
    name = find_name([name for name in table.schema.names if name not in vector_names], LABEL_NAMES)
    if name is not None and pa.types.is_floating(table.schema.field(name).type):
        sample_count = min(table.row_count, _KEY_SAMPLE_ROWS)
        values = table.read(pa.schema([table.schema.field(name)]), 0, sample_count)[0]
        return None if (values.to_numpy() % 1 > 0).any() else name
    return name
