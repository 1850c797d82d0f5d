"""Arrow IPC files, JSON Lines, and the in-memory tables of pandas, Polars and Hugging Face datasets."""

import io
import json
import mmap
from collections.abc import Iterator
from typing import TYPE_CHECKING

import pyarrow as pa
import pyarrow.json

from streamhash.errors import InputError
from streamhash.readers.formats.table import ArrowTable, MemoryTable, Table, collect_tables
from streamhash.readers.formats.text import get_text_block_size, open_text_file
from streamhash.readers.formats.text_values import CellParser
from streamhash.readers.location import Location

if TYPE_CHECKING:
    import datasets


def open_arrow(location: Location) -> Table:
    """Open the IPC file format (Feather) or stream format (Hugging Face). Uncompressed data is not copied."""
    with open(location.path, "rb") as file:
        buffer = pa.py_buffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ, trackfd=False))
    is_stream = buffer[:6].to_pybytes() != b"ARROW1"
    reader = pa.ipc.open_stream(buffer) if is_stream else pa.ipc.open_file(buffer)
    batches = reader if is_stream else map(reader.get_batch, range(reader.num_record_batches))

    def iter_tables() -> Iterator[pa.Table]:
        yield pa.Table.from_batches([], reader.schema)
        for batch in batches:
            batch.validate(full=True)  # a corrupt offset would otherwise crash the process
            yield pa.table(batch)

    table = collect_tables(iter_tables(), mapped_buffer=buffer)
    return MemoryTable(table.replace_schema_metadata(reader.schema.metadata), location.path)


def open_json_lines(location: Location) -> Table:
    def iter_tables() -> Iterator[pa.Table]:
        line_number = 1
        with open_text_file(location.path) as file:
            while lines := file.readlines(get_text_block_size()):
                data = "".join(lines).encode()
                options = pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 1)
                try:
                    yield pyarrow.json.read_json(io.BytesIO(data), options)
                except pa.ArrowInvalid as error:
                    number = next(
                        (n for n, line in enumerate(lines, line_number) if not _is_json_object(line)), None
                    )
                    position = (
                        f"line {number}"
                        if number
                        else f"lines {line_number} to {line_number + len(lines) - 1}"
                    )
                    raise InputError(
                        f"{location.path}, {position}: {error!s:.200} Write one JSON object per line, with "
                        "one type per key and no NaN."
                    ) from error
                line_number += len(lines)
        yield pa.table({})

    table = collect_tables(iter_tables())
    for index, field in enumerate(table.schema):
        if field.type == pa.string():  # Arrow's reader recognizes only some ISO 8601 timestamps
            parser = CellParser(table[index], f"{location.path}, column {field.name}")
            if pa.types.is_temporal(data_type := parser.infer_type(dates_only=True)):
                table = table.set_column(index, field.name, parser.parse_cells(table[index], data_type))
    return MemoryTable(table, location.path)


def _is_json_object(line: str) -> bool:
    try:
        return isinstance(json.loads(line.strip() or "{}", parse_constant=int), dict)  # int rejects NaN
    except ValueError:
        return False


class HuggingFaceTable(ArrowTable):
    """A `datasets.Dataset`. Slicing applies its shuffle, selection or filter."""

    def __init__(self, dataset: datasets.Dataset, name: str) -> None:
        self._dataset = dataset.with_format("arrow")
        super().__init__(name, dataset.features.arrow_schema, len(dataset))

    def read_stored(self, names: list[str], start: int, stop: int) -> pa.Table:
        if start >= stop:
            return pa.Table.from_batches([], self._dataset.features.arrow_schema)
        return self._dataset[start:stop].select(list({self._stored_names[name]: None for name in names}))
