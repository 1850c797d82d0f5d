"""Commands that read or change stored rows: list, update, delete and export."""

import sys
from pathlib import PurePath
from typing import TYPE_CHECKING

import click

import streamhash
from streamhash.cli import options
from streamhash.cli.arguments import parse_column_names
from streamhash.cli.options import drop_unset, is_option_set, reject_options, warn_no_effect
from streamhash.cli.output import Printer, print_diagnostic
from streamhash.cli.queries import parse_id_arguments
from streamhash.io.serialization import convert_to_json_value

if TYPE_CHECKING:
    import numpy as np

    from streamhash.api.arguments import BitOrder
    from streamhash.api.index import Index
    from streamhash.runtime.executor import Client

_ID_FILE_SUFFIXES = (".txt", ".csv", ".tsv", ".npy", ".parquet")


@click.command("list", short_help="Print or count the rows that match a filter.")
@options.index_argument
@click.argument("ids", metavar="[ID]...", nargs=-1)
@options.where_option
@options.columns_option
@click.option("--limit", type=click.IntRange(0), help="Print at most this many rows.")
@click.option("--count", is_flag=True, help="Print only the number of rows.")
@options.format_option
def list_rows(
    path: str,
    ids: tuple[str, ...],
    where: str | None,
    columns: tuple[str, ...],
    limit: int | None,
    count: bool,
    printer: Printer,
) -> None:
    """Print the id and columns of the rows of INDEX in insertion order, or of the rows with each ID.

    \b
      streamhash list shop.idx --where "price > 100" --columns title
      streamhash list shop.idx --where in_stock --count
    """
    index = streamhash.open(path)
    row_ids = parse_id_arguments(index, ids) if ids else None
    if count:
        warn_no_effect("with --count", columns=columns, limit=limit)
        printer.write_record({"rows": index.count_rows(where, ids=row_ids)})
        return
    if ids:
        reject_options("to a list of ids", where=where, limit=limit)
    names = parse_column_names(index, columns or ["*"]) or []
    field_names = ["id", *names]
    batches = index.iter_rows(where, names, limit=limit) if row_ids is None else [index.get(row_ids, names)]
    for batch in batches:
        values = [convert_to_json_value(batch.columns[name]) for name in names]
        printer.write_rows(field_names, zip(batch.ids.tolist(), *values, strict=True))
    printer.write_rows(field_names, ())


@click.command(short_help="Change the columns or labels of stored rows.")
@options.index_argument
@click.argument("table", required=False)
@click.option("--columns", metavar="FILE", help="The same as TABLE, as on `build` and `add`.")
@click.option("--ids", metavar="FILE", help="The id of each row.  [default: the table's id column]")
@click.option("--labels", metavar="FILE", help="New classes of each row. A table with ids is joined by id.")
@options.memory_option
@options.format_option
def update(
    path: str, table: str | None, columns: str | None, ids: str | None, labels: str | None, printer: Printer
) -> None:
    """Write the columns of TABLE, or --labels, to existing rows of INDEX, in one commit.

    The vectors and all other columns are unchanged. An unknown id is an error.

    \b
      streamhash update shop.idx prices.csv
      streamhash update shop.idx --ids reviewed.txt --labels classes.txt
    """
    from streamhash.readers.ids import open_ids

    if table is not None:
        reject_options("together with TABLE", columns=columns)
    table = table or columns
    if table is None and (labels is None or ids is None):
        raise click.UsageError("Pass a TABLE of new column values, or --ids and --labels.")
    index = streamhash.open(path)
    row_ids = open_ids(ids or f"{table}:id", None, index.id_type)[:]
    with index.writer() as writer:
        writer.update(row_ids, **drop_unset(columns=table, labels=labels))
    printer.write_record({"index": path, "updated": len(row_ids), "rows": len(index)})


@click.command(short_help="Delete rows by id or by filter.")
@options.index_argument
@click.argument("id_arguments", metavar="[ID]...", nargs=-1)
@click.option("--id", "id_options", metavar="ID", multiple=True, help="An id, which may begin with a dash.")
@click.option("--ids", "id_file", metavar="FILE", help="A file of ids, or - for lines on standard input.")
@click.option("--where", metavar="FILTER", help="Delete all rows that match this SQL predicate.")
@options.resource_options
def delete(
    path: str,
    id_arguments: tuple[str, ...],
    id_options: tuple[str, ...],
    id_file: str | None,
    where: str | None,
    client: Client | None,
    printer: Printer,
) -> None:
    """Delete rows of INDEX in one commit. `compact` then reclaims their space.

    An ID is always an id, even if a file has that name.

    \b
      streamhash delete photos.idx 17 18
      streamhash delete photos.idx --ids withdrawn.txt
      streamhash delete shop.idx --where "price > 1000"
    """
    if bool(id_arguments or id_options or id_file) == (where is not None):
        raise click.UsageError("Pass either ids (ID, --id or --ids FILE) or --where.")
    index = streamhash.open(path)
    file_name = next((text for text in id_arguments if text.lower().endswith(_ID_FILE_SUFFIXES)), None)
    file_hint = "" if file_name is None else f" For a file of ids, pass --ids {file_name}."
    if file_name is not None and index.id_type is int:
        raise click.UsageError(f"{file_name} is not an integer id.{file_hint}")
    id_arrays = [parse_id_arguments(index, [*id_arguments, *id_options])]
    if id_file is not None:
        id_arrays.append(_read_ids(index, id_file))
    with index.writer(client=client) as writer:
        initial_count = len(index.refresh())  # under the writer's lock, so no other commit is counted
        if where is not None:
            writer.delete(where=where)
        for ids in filter(len, id_arrays):
            writer.delete(ids)
    deleted_count = initial_count - len(index)
    requested_count = sum(map(len, id_arrays))
    printer.write_record({"index": path, "deleted": deleted_count, "rows": len(index)})
    if deleted_count < requested_count:
        print_diagnostic(
            f"warning: {requested_count - deleted_count:,} of the {requested_count:,} ids were not in the "
            f"index, or were repeated.{file_hint}"
        )


def _read_ids(index: Index, id_file: str) -> np.ndarray:
    from streamhash.readers.ids import open_ids, read_id_stream

    if id_file != "-":
        return open_ids(id_file, None, index.id_type)[:]
    ids = read_id_stream(sys.stdin.buffer, index.id_type)
    return parse_id_arguments(index, ids.tolist()) if index.id_type is str else ids  # relative photo paths


@click.command(short_help="Write rows to Parquet or NumPy files.")
@options.index_argument
@click.argument("output")
@options.where_option
@options.columns_option
@click.option(
    "--vectors/--no-vectors", default=None, help="Include the vectors.  [default: in .parquet and .npz]"
)
@options.bit_order_option
@options.memory_option
@options.format_option
def export(
    path: str,
    output: str,
    where: str | None,
    columns: tuple[str, ...],
    vectors: bool | None,
    bit_order: BitOrder,
    printer: Printer,
) -> None:
    """Write the rows of INDEX to OUTPUT in insertion order. No file is overwritten.

    \b
    NAME.parquet  one table with the ids, vectors, labels and columns
    NAME.npz      one file with the arrays `codes`, `ids` and `vectors`
    NAME.npy      the codes, with NAME.ids.npy beside them
    DIRECTORY     codes.npy and ids.npy
    """
    index = streamhash.open(path)
    is_parquet = PurePath(output).suffix.lower() == ".parquet"
    if not index.bits or (is_parquet and index.has_vectors and vectors is not False):
        warn_no_effect("on an export without codes", bit_order=is_option_set("bit_order"))
    arguments = drop_unset(where=where, columns=parse_column_names(index, columns), vectors=vectors)
    files = [str(file) for file in streamhash.export(index, output, bit_order=bit_order, **arguments)]
    if is_parquet:
        printer.write_record({"table": files[0], "rows": index.count_rows(where)})
        return
    if len(files) == 1:
        printer.write_record(dict.fromkeys(["codes", "ids"] if index.bits else ["ids"], files[0]))
    else:
        array_names = ["codes", "ids", "vectors"] if index.bits else ["vectors", "ids"]
        printer.write_record(dict(zip(array_names, files, strict=False)))
