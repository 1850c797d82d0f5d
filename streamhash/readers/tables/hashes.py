"""Codes stored one per cell: 64-bit integers, hexadecimal or binary digits, or raw bytes."""

import re

import numpy as np
import pyarrow as pa

from streamhash.errors import InputError
from streamhash.readers.formats.table import Table, is_list, is_number_list, is_string, is_unnamed
from streamhash.readers.formats.text_layout import VECTOR_TEXT
from streamhash.readers.names import CODE_NAMES, find_name, is_id_name, is_label_name
from streamhash.readers.tables.roles import choose_vector_columns, create_column_error

_HASH_TEXT = re.compile(r"(0[xX])?[0-9a-fA-F]{8,}|-\d{8,}")


def choose_code_columns(table: Table, selector: str | None) -> list[str]:
    if selector is not None:
        return choose_vector_columns(table, selector)
    names = [
        name
        for name in table.schema.names
        if not (is_id_name(name) or is_label_name(name) or is_unnamed(name))
    ]
    types = {name: table.schema.field(name).type for name in names}
    candidates = [name for name in names if find_name([name], CODE_NAMES)]
    if not candidates and not any(map(is_number_list, types.values())):
        candidates = [
            name for name in names if all(map(_HASH_TEXT.fullmatch, table.sample_strings(name)[:16] or [""]))
        ]
    if len(candidates) > 1:
        raise create_column_error(table, "has several candidates for the codes", candidates)
    return candidates or (names if len(names) == 1 else choose_vector_columns(table, None))


def is_hash_column(table: Table, names: list[str]) -> bool:
    data_type = table.schema.field(names[0]).type
    if len(names) > 1 or is_list(data_type) or data_type in (pa.uint8(), pa.int8(), pa.bool_()):
        return False
    return not (is_string(data_type) and VECTOR_TEXT.fullmatch("".join(table.sample_strings(names[0])[:1])))


class HashArray:
    """The RowArray of a column of hashes, as bytes with the most significant first."""

    dtype = np.dtype(np.uint8)

    def __init__(self, table: Table, name: str, bits: int | None) -> None:
        self._table, self._name = table, name
        sample = [value for value in table.read_values(name, 0, 200).tolist() if value is not None]
        words = [value for value in sample if isinstance(value, str)]
        length = max((len(word.lower().removeprefix("0x")) for word in words), default=0)
        is_uniform = all(len(word) == length for word in words)
        if words and is_uniform and length >= 8 and set("".join(words)) <= set("01"):
            self._base, self._bit_count = 2, length
        elif words and (
            (is_uniform and (length == 16 or length > 20)) or re.search("[a-fA-Fx]", "".join(words))
        ):
            self._base, self._bit_count = 16, 4 * length if is_uniform else bits or -(-length // 16) * 64
        elif sample and isinstance(sample[0], bytes):
            self._base, self._bit_count = 256, 8 * len(sample[0])
        else:
            data_type = table.schema.field(name).type
            self._base, self._bit_count = (
                10,
                bits or (data_type.bit_width if pa.types.is_integer(data_type) else 64),
            )
        self.shape = (table.row_count, -(-self._bit_count // 8))

    def __getitem__(self, rows: slice) -> np.ndarray:
        start, stop, _ = rows.indices(self.shape[0])
        values = self._table.read_values(self._name, start, stop)
        if values.dtype.kind in "iu" and 8 * values.itemsize == self._bit_count:
            return values.astype(values.dtype.newbyteorder(">")).view(np.uint8).reshape(-1, self.shape[1])
        data = b"".join(self._encode_hash(value, row) for row, value in enumerate(values.tolist(), start))
        return np.frombuffer(data, np.uint8).reshape(-1, self.shape[1])

    def _encode_hash(self, value: object, row: int) -> bytes:
        bit_count, size = self._bit_count, self.shape[1]
        if isinstance(value, bytes) and len(value) == size:
            return value
        if isinstance(value, str) and re.fullmatch(
            {2: "[01]+", 10: r"-?\d+", 16: "(0[xX])?[0-9a-fA-F]+"}[self._base], value
        ):
            value = int(value, self._base)
        if not isinstance(value, int) or not -(1 << bit_count - 1) <= value < 1 << bit_count:
            raise InputError(
                f"{self._table.describe_row(row)}: {value!r:.80} is not a code of {bit_count} bits. "
                "Write integers or hexadecimal digits; floating point loses bits."
            )
        return (value % (1 << bit_count) << -bit_count % 8).to_bytes(size)
