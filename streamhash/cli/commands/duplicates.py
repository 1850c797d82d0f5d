"""The duplicates and graph commands."""

import os
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import streamhash
from streamhash.cli import options
from streamhash.cli.options import drop_unset, reject_options, warn_no_effect
from streamhash.cli.output import Printer
from streamhash.cli.queries import QueryReader
from streamhash.io.serialization import convert_to_json_value, write_csv_rows

if TYPE_CHECKING:
    import pyarrow as pa

    from streamhash.api.index import Index
    from streamhash.runtime.executor import Client
    from streamhash.search.results import RadiusHits

_OUTPUT_SUFFIXES = (".parquet", ".arrow", ".csv")
_OUTPUT_BATCH_SIZE = 4096


def _check_output_path(_: click.Context, __: click.Parameter, value: str | None) -> Path | None:
    if value is None:
        return None
    path = Path(value).expanduser()
    if path.suffix.lower() not in _OUTPUT_SUFFIXES:
        raise click.BadParameter(f"{value} must end with one of {', '.join(_OUTPUT_SUFFIXES)}.")
    if os.path.lexists(path):
        raise click.BadParameter(f"{value} already exists. Remove it, or choose another path.")
    return path


@click.command(short_help="Find groups of duplicates, or stored copies of new rows.")
@options.index_argument
@click.argument("inputs", metavar="[NEW]...", nargs=-1)
@click.option(
    "--keep",
    type=click.Choice(["largest", "oldest", "first"]),
    help="Print a plan, with the row of each group to keep.",
)
@click.option(
    "--max-distance",
    type=click.FloatRange(0),
    help="A fixed threshold in the index's metric.  [default: verified photos, or local thresholds]",
)
@click.option("--radius", type=click.IntRange(0), help="Join codes within this Hamming distance instead.")
@options.where_option
@click.option(
    "--output",
    metavar="FILE",
    callback=_check_output_path,
    help="Write the plan, or the copies of NEW, to a .parquet, .arrow or .csv file.",
)
@options.codes_options
@options.encoder_options
@options.html_option
@options.threads_option
@options.resource_options
def duplicates(
    path: str,
    inputs: tuple[str, ...],
    keep: str | None,
    max_distance: float | None,
    radius: int | None,
    where: str | None,
    output: Path | None,
    html: str | None,
    threads: int | None,
    client: Client | None,
    printer: Printer,
    **reader_options: Any,
) -> None:
    """Print the groups of duplicates in INDEX. Nothing is deleted or moved.

    With NEW features, codes, photos or another index, print instead each of those rows that has copies in
    INDEX, with their ids. Nothing is added.

    \b
      streamhash duplicates photos.idx --html groups.html
      streamhash duplicates photos.idx --keep largest --format csv
      streamhash duplicates photos.idx ~/Downloads
      streamhash duplicates train.idx test.idx
    """
    options.check_bit_order(reader_options["codes"], reader_options["bit_order"])
    if radius is not None:
        reject_options("with --radius", max_distance=max_distance)
    index = streamhash.open(path)
    search_options = drop_unset(radius=radius, max_distance=max_distance, where=where, threads=threads)
    page_groups: list[list[Any]] | pa.Table
    if inputs:
        reject_options("to NEW rows", keep=keep)
        page_groups = _report_copies(
            QueryReader(index, **reader_options), inputs, search_options, output, printer
        )
    else:
        reject_options("without NEW rows", **{**reader_options, "bit_order": None})
        page_groups = _report_groups(
            index, keep, bool(html), search_options | {"client": client}, output, printer
        )
    if html:
        streamhash.duplicates_page(html, index, page_groups)


def _report_groups(
    index: Index,
    keep: Any,
    has_page: bool,
    search_options: dict[str, Any],
    output: Path | None,
    printer: Printer,
) -> list[list[Any]] | pa.Table:
    """Print or write the groups or their plan, and return what a page should show."""
    if keep or output:
        plan = streamhash.plan_deduplication(index, keep, **search_options)
        _output_table(plan, output, printer)
        return plan
    if has_page and "radius" not in search_options:  # a plan would split the chains that a radius joins
        page_groups = streamhash.plan_deduplication(index, **search_options)
        rows = zip(page_groups["group"].to_pylist(), _convert_to_values(page_groups["id"]), strict=True)
        groups = [[row_id for _, row_id in members] for _, members in groupby(rows, itemgetter(0))]
    else:
        groups = page_groups = index.duplicates(**search_options)
    if printer.format == "jsonl":
        printer.write_json_lines({"ids": ids} for ids in groups)
    else:
        printer.write_rows(
            ("group", "id"), ((group, row_id) for group, ids in enumerate(groups) for row_id in ids)
        )
    return page_groups


def _report_copies(
    reader: QueryReader,
    inputs: tuple[str, ...],
    search_options: dict[str, Any],
    output: Path | None,
    printer: Printer,
) -> list[list[Any]]:
    """Print or write the copies of the new rows, and return the groups that a page should show."""
    hits, name_key = _find_copies(reader, inputs, search_options)
    query_ids = getattr(hits, "query_ids", None)
    names = range(len(hits)) if query_ids is None else query_ids.tolist()
    found = [(query, names[query], ids.tolist()) for query, ids in enumerate(hits.ids) if len(ids)]
    if output:
        _output_table(hits.to_arrow(), output, printer)
    elif printer.format == "jsonl":
        matches = hits.columns.get("match")
        printer.write_json_lines(
            {"query": query, "ids": ids}
            | ({name_key: name} if name_key else {})
            | ({"matches": matches[query].tolist()} if matches else {})
            for query, name, ids in found
        )
    else:
        printer.write_rows(("query", "id"), ((name, row_id) for _, name, ids in found for row_id in ids))
    return [[name, *ids] if isinstance(name, str) else ids for _, name, ids in found]


def _find_copies(
    reader: QueryReader, inputs: tuple[str, ...], search_options: dict[str, Any]
) -> tuple[RadiusHits, str | None]:
    """Return the hits, and the JSON key for the name of a query if queries have names."""
    from streamhash.photos.access import is_photo_id
    from streamhash.photos.walk import is_photo_input
    from streamhash.store.schema import MANIFEST_NAME

    index = reader.index
    if len(inputs) == 1 and Path(inputs[0], MANIFEST_NAME).expanduser().is_file():
        reject_options(
            "to an index", codes=reader.codes, encoder=reader.encoder, text_encoder=reader.text_encoder
        )
        warn_no_effect("on an index, which needs no encoder", device=reader.device)
        return index.copies_of(streamhash.open(inputs[0]), **search_options), "query_id"
    if all(is_photo_id(path) or is_photo_input(path) for path in inputs):
        reject_options("to photos", codes=reader.codes)
        warn_no_effect("on photos", text_encoder=reader.text_encoder)
        encoder_options = drop_unset(encoder=reader.encoder, device=reader.device)
        return streamhash.find_photo_copies(index, inputs, **search_options, **encoder_options), "photo"
    batch = reader.open_batch(inputs)
    if batch.kind != "codes":
        return index.copies_of(batch.values, **search_options), None
    if "radius" not in search_options:
        raise click.UsageError("Codes can be compared only by Hamming distance. Pass --radius.")
    return index.within(batch.values, **search_options), None


def _convert_to_values(column: pa.ChunkedArray) -> list[Any]:
    """Arrow holds file names with undecodable bytes as binary."""
    return [os.fsdecode(value) if isinstance(value, bytes) else value for value in column.to_pylist()]


def _output_table(table: pa.Table, path: Path | None, printer: Printer) -> None:
    """Print `table`, or write it to `path` in the format of its suffix."""
    from pyarrow import feather, parquet

    from streamhash.io import disk

    rows = (
        list(map(convert_to_json_value, row))
        for batch in table.to_batches(_OUTPUT_BATCH_SIZE)
        for row in zip(*map(_convert_to_values, batch.columns), strict=True)
    )
    if path is None:
        printer.write_rows(table.column_names, rows)
        return
    with (
        disk.write_atomically(path, overwrite=False) as temporary_path,
        disk.translate_os_errors("write", path),
    ):
        match path.suffix.lower():
            case ".parquet":
                parquet.write_table(table, temporary_path)
            case ".arrow":
                feather.write_feather(table, temporary_path)
            case _:
                with temporary_path.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file:
                    write_csv_rows(file, [table.column_names])
                    write_csv_rows(file, rows)
        disk.sync_file(temporary_path)
    printer.write_record({"file": str(path), "rows": len(table)})


@click.command(short_help="Print the nearest neighbors of every row.")
@options.index_argument
@options.k_option("Neighbors per row.")
@click.option(
    "--recall",
    type=click.FloatRange(0, 1, min_open=True),
    help="Target fraction of the true neighbors; 1 is exact.  [default: 0.9]",
)
@options.where_option
@options.resource_options
def graph(
    path: str, k: int, recall: float | None, where: str | None, client: Client | None, printer: Printer
) -> None:
    """Print the k-nearest-neighbor graph of INDEX, in insertion order."""
    result = streamhash.knn_graph(
        streamhash.open(path), k, client=client, **drop_unset(recall=recall, where=where)
    )
    ids = result.ids
    assert ids is not None
    rows = (
        (ids[row : row + 1].tolist()[0], ids[result.neighbours[row]].tolist(), result.distances[row].tolist())
        for row in range(len(ids))
    )
    if printer.format == "jsonl":
        printer.write_json_lines(
            {"id": row_id, "ids": neighbors, "distances": distances} for row_id, neighbors, distances in rows
        )
        return
    edges = (
        (row_id, rank, distance, neighbor)
        for row_id, neighbors, distances in rows
        for rank, (neighbor, distance) in enumerate(zip(neighbors, distances, strict=True), 1)
    )
    printer.write_rows(("id", "rank", "distance", "neighbor"), edges)
