"""Labels in a table: a column of classes, a list per row, or a matrix of 0/1 or -1/0/1 columns."""

import re
import unicodedata
import warnings
from decimal import Decimal

import numpy as np
import pyarrow as pa

from streamhash.core.labels import Labels, concatenate_labels
from streamhash.errors import InputError
from streamhash.readers.formats.table import (
    SAMPLE_ROWS,
    Table,
    is_list,
    is_number_list,
    is_string,
    is_unnamed,
)
from streamhash.readers.formats.text import TextTable
from streamhash.readers.formats.text_layout import NULL_WORDS, is_number_text
from streamhash.readers.location import Location
from streamhash.readers.names import ID_NAMES, LABEL_NAMES, find_name, is_label_name
from streamhash.readers.open import open_table
from streamhash.readers.tables.ids import JoinTarget, TableIds, compute_column_keys
from streamhash.readers.tables.parts import PartitionedTable
from streamhash.readers.tables.roles import create_column_error, list_scalar_columns, select_columns
from streamhash.runtime.memory import split_range

_FLAG_WORDS = {"": False, "false": False, "no": False, "true": True, "yes": True, "x": True}
_INTEGER = re.compile(r"(0|-?[1-9][0-9]{0,17})(\.0*)?|-?[0-9](\.[0-9]+)?[eE]\+[0-9]+")
_MIN_DISTINCT_ROWS = 9  # in fewer rows, classes are often distinct by chance
_BLOCK_ROWS = 1 << 18


def read_label_files(locations: list[Location], target: JoinTarget, name: str) -> Labels:
    row_count = target.row_count if len(locations) == 1 else None
    parts = [
        _read_labels_and_keys(*open_table(location, "labels", row_count), target) for location in locations
    ]
    return _join_parts(parts, target, name)


def read_label_table(table: Table, target: JoinTarget) -> Labels:
    return _join_parts([_read_labels_and_keys(table, None, target)], target, table.name)


def _join_parts(parts: list[tuple[Labels, np.ndarray | None]], target: JoinTarget, name: str) -> Labels:
    labels = concatenate_labels([labels for labels, _ in parts])
    keys = [keys for _, keys in parts if keys is not None]
    if keys and len(keys) < len(parts):
        raise InputError(f"Only some files of {name} have an id column. Add one to all of them or to none.")
    return join_labels(labels, np.concatenate(keys), target, name) if keys else labels


def join_labels(labels: Labels, keys: np.ndarray, target: JoinTarget, name: str) -> Labels:
    """Give each row of `target` the labels of all rows whose key is its id."""
    if (matches := target.match_keys(keys, name, "labels")) is None:
        return labels
    matched = labels.take_rows(matches[1])
    return Labels.from_pairs(
        labels.classes, matches[0][matched.get_row_indices()], matched.class_indices, target.row_count
    )


def read_label_columns(table: Table, names: list[str]) -> Labels:
    """Return the union of the classes in the columns `names`. Text cells may list several classes."""
    if not table.is_text and len(names) == 1:
        return Labels.from_array(table.read_values(names[0], 0, table.row_count), table.name)
    parts = [Labels.from_rows([], table.name)]
    for start, stop in split_range(table.row_count, _BLOCK_ROWS):
        rows: dict[tuple[object, ...], int] = {}  # each distinct row is parsed once
        cells = zip(*(table.read_values(name, start, stop).tolist() for name in names), strict=True)
        indices = np.array([rows.setdefault(row, len(rows)) for row in cells])
        classes = [_split_classes(row) if table.is_text else row for row in rows]
        parts.append(Labels.from_rows(classes, table.name, maybe_matrix=False).take_rows(indices))
    labels = concatenate_labels(parts)
    return _parse_class_names(labels, table.name) if table.is_text else labels


def _read_labels_and_keys(
    table: Table, selector: str | None, target: JoinTarget
) -> tuple[Labels, np.ndarray | None]:
    if table.is_text and table.has_header and not table.row_count:
        raise InputError(f"{table.name} has a header and no rows. Export it again.")
    selected = select_columns(table, selector) if selector else None
    id_name = _find_id_column(table, selected or [find_name(table.schema.names, LABEL_NAMES) or ""], target)
    names, is_matrix = _choose_label_columns(table, selected, id_name)
    labels = _read_matrix(table, names) if is_matrix else read_label_columns(table, names)
    if table.is_text and table.row_count and not labels.classes:
        raise InputError(
            f"{table.name}: the column of labels is empty. Fill it in, or select another as FILE:NAME."
        )
    if id_name is not None:
        ids = TableIds(PartitionedTable(table, "ids"), [id_name])
        return labels, compute_column_keys(ids)
    if isinstance(table, TextTable) and not is_matrix and 0 < table.row_count < target.row_count:
        # A blank line is a row without labels only if the row counts then agree.
        skipped = table.layout.skipped_line_count
        rows = table.get_line_numbers() - skipped - 1
        if rows[-1] < target.row_count <= table.line_count - skipped:
            labels = Labels.from_pairs(
                labels.classes, rows[labels.get_row_indices()], labels.class_indices, target.row_count
            )
    return labels, None


def _split_classes(cells: tuple[object, ...]) -> list[str]:
    """Return the classes in cells such as `cat`, `cat;dog` or `['cat', 'dog']`."""
    classes = []
    for cell in map(str, filter(None, cells)):
        if cell.startswith("[") and cell.endswith("]"):
            classes += [
                word.strip(" \t\0'\"") for word in re.split(r"[;,|]|(?<=[\d']) +(?=[\d'])", cell[1:-1])
            ]
        else:
            classes += [word.strip(" \t\0") for word in re.split("[;,|]", cell)]
    return classes


def _parse_class_names(labels: Labels, name: str) -> Labels:
    """Convert classes read as text to integers if all are, and otherwise to Unicode NFC."""
    words = [unicodedata.normalize("NFC", str(word)) for word in labels.classes]
    numbers = {
        word: int(Decimal(word)) for word in words if _INTEGER.fullmatch(word) and float(word).is_integer()
    }
    others = [word for word in words if word not in numbers and word.lower() not in NULL_WORDS]
    if numbers and not others:
        return labels.rename_classes([numbers.get(word) for word in words])
    if len(numbers) > len(others):
        warnings.warn(f"{name}: {others[0]!r} is not an integer, so all classes are names.", stacklevel=2)
    spellings: dict[str, str] = {}
    for word in words:
        other = spellings.setdefault(unicodedata.normalize("NFKC", word).casefold().rstrip("."), word)
        if other != word:
            warnings.warn(
                f"{name}: {other!r} and {word!r} are two classes. If they are one, spell them alike.",
                stacklevel=2,
            )
            break
    return labels.rename_classes(words)


def _parse_flag(cell: str) -> bool | None:
    if is_number_text(cell) and "," not in cell:
        return {1.0: True, 0.0: False, -1.0: False}.get(float(cell.replace("\N{MINUS SIGN}", "-")))
    return _FLAG_WORDS.get(cell.casefold())


def _has_flags(table: Table, name: str) -> bool:
    """The majority of cells decides, so that a mistyped cell is an error and its class is not dropped."""
    cells = table.sample_strings(name)
    return not cells or 2 * sum(_parse_flag(cell.strip("()")) is not None for cell in cells) > len(cells)


def _resembles_ids(table: Table, name: str) -> bool:
    cells, last_name = table.sample_strings(name), table.schema.names[-1]
    has_numbers = any(is_number_text(cell) and not re.match("0[0-9]", cell) for cell in cells)
    precedes_numbers = name != last_name and all(map(is_number_text, table.sample_strings(last_name)))
    is_distinct = len(set(cells)) == min(table.row_count, SAMPLE_ROWS)
    return is_distinct and not has_numbers and (len(cells) >= _MIN_DISTINCT_ROWS or precedes_numbers)


def _find_id_column(table: Table, label_names: list[str], target: JoinTarget) -> str | None:
    """Return the column that contains the rows' ids, or else one whose name or values resemble ids."""
    names = [
        name
        for name in list_scalar_columns(table)
        if name not in label_names and table.schema.field(name).type != pa.binary()
    ]
    named = find_name(names, ID_NAMES)
    if len(table.schema) == 1:
        if named is not None:
            raise InputError(f"{table.name} has ids and no labels. Add a column named label.")
        return None
    if not target.has_ids and any(
        is_number_list(field.type) for field in table.schema if field.name not in label_names
    ):
        return None  # a file of features, whose labels are in the order of its rows
    if named is not None and table.row_count > 2 and _has_flags(table, named):
        named = None  # a class that happens to be called "name" or "key"
    overlaps = {}
    for name in sorted(names, key=lambda name: name != named) if target.has_ids else ():
        cells = table.sample_strings(name)
        # Class numbers and row numbers are often among integer ids by chance.
        is_first_key = (
            name == table.schema.names[0] and len(set(cells)) == len(cells) and not _has_flags(table, name)
        )
        is_key = (is_first_key or name == table.index_name) and not is_unnamed(name)
        if (
            name == named
            or is_key
            or (is_string(table.schema.field(name).type) and not all(map(str.isdecimal, cells)))
        ):
            overlaps[name] = target.compute_overlap(cells)
    if overlaps and max(overlaps.values()) > 0.5:
        return max(overlaps, key=overlaps.__getitem__)
    unnamed = (name for name in names if table.is_text and (not table.has_header or is_unnamed(name)))
    return named or next((name for name in unnamed if _resembles_ids(table, name)), None)


def _choose_label_columns(
    table: Table, selected: list[str] | None, id_name: str | None
) -> tuple[list[str], bool]:
    """Return the columns that contain the labels, and whether they are a matrix."""
    if selected is not None:
        return selected, len(selected) > 1 and all(_has_flags(table, name) for name in selected)
    names = [name for name in table.schema.names if name != id_name and not is_unnamed(name)]
    if not table.has_header:
        names = [name for name in names if id_name is None or not _resembles_ids(table, name)] or names
        flag_count = sum(
            _parse_flag(cell) is not None for name in names for cell in table.sample_strings(name)
        )
        return names, len(names) > 1 and flag_count > 0.9 * len(names) * min(table.row_count, SAMPLE_ROWS)
    flags = [name for name in names if not is_list(table.schema.field(name).type) and _has_flags(table, name)]
    named = list(filter(is_label_name, names))
    if len(flags) > 1 and any(map(table.sample_strings, flags)) and set(named) <= set(flags):
        exact = find_name(names, LABEL_NAMES[:2])
        return (flags, True) if exact is None else ([exact], False)
    if (exact := find_name(names, LABEL_NAMES)) is not None:
        return [exact], False
    if named or len(names) == 1 or all(map(str.isdecimal, names)):
        return named or names, False
    raise create_column_error(table, "has several candidates for the labels")


def _read_matrix(table: Table, names: list[str]) -> Labels:
    row_indices = []
    for name in names:
        cells = table.read_values(name, 0, table.row_count).tolist()
        flags = {cell: _parse_flag("" if cell is None else str(cell)) for cell in set(cells)}
        values = [flags[cell] for cell in cells]
        if None in flags.values():
            row = values.index(None)
            raise InputError(
                f"{table.describe_row(row)}, column {name}: {cells[row]!r} in a matrix of labels. "
                "Write 1 for yes, and 0 or -1 for no."
            )
        row_indices.append(np.flatnonzero(np.array(values, bool)))
    class_indices = np.repeat(np.arange(len(names)), list(map(len, row_indices)))
    is_numbered = not table.has_header or names == list(map(str, range(len(names))))
    classes = range(len(names)) if is_numbered else [unicodedata.normalize("NFC", name) for name in names]
    return Labels.from_pairs(classes, np.concatenate(row_indices), class_indices, table.row_count)
