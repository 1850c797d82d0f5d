"""The search command."""

import sys
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import click

import streamhash
from streamhash.cli import options
from streamhash.cli.arguments import parse_column_names
from streamhash.cli.options import drop_unset, is_option_set, reject_options, warn_no_effect
from streamhash.cli.output import Printer, print_diagnostic
from streamhash.cli.queries import QueryBatch, QueryReader, parse_id_arguments
from streamhash.errors import InputError
from streamhash.io.serialization import convert_to_json_value

if TYPE_CHECKING:
    import numpy as np

    from streamhash.api.index import Index
    from streamhash.runtime.executor import Client
    from streamhash.search.results import Hits, RadiusHits

_MAX_HITS_PER_BATCH = 1 << 19
_MAX_HTML_QUERIES = 3000
_HIT_FIELD_NAMES = ("query", "rank", "distance", "id")


@click.command(short_help="Find the nearest rows to features, photos, text or stored ids.")
@options.index_argument
@click.argument("inputs", metavar="[QUERIES]...", nargs=-1)
@options.k_option("Hits per query.")
@click.option("--text", "texts", metavar="WORDS", multiple=True, help="Search a photo index by text.")
@click.option("--id", "ids", metavar="ID", multiple=True, help="Search with the stored row of this id.")
@options.where_option
@options.columns_option
@click.option("--label", "labels", metavar="L", multiple=True, help="Only rows with any of these labels.")
@click.option("--among", metavar="FILE", help="Only rows whose ids are in this file.")
@click.option(
    "--recall",
    type=click.FloatRange(0, 1, min_open=True),
    help="Target fraction of the true neighbors; 1 is exact.  [default: 0.95; 1 with --codes]",
)
@click.option("--no-rescore", is_flag=True, help="Rank every row by its code alone.")
@options.codes_options
@click.option("--radius", type=click.IntRange(0), help="With --codes: all rows within this Hamming distance.")
@click.option("--statistics", is_flag=True, help="Report lists probed and rows scanned on standard error.")
@options.encoder_options
@options.html_option
@options.threads_option
@options.resource_options
def search(
    path: str,
    inputs: tuple[str, ...],
    k: int,
    texts: tuple[str, ...],
    ids: tuple[str, ...],
    where: str | None,
    columns: tuple[str, ...],
    labels: tuple[str, ...],
    among: str | None,
    recall: float | None,
    no_rescore: bool,
    radius: int | None,
    statistics: bool,
    html: str | None,
    threads: int | None,
    client: Client | None,
    printer: Printer,
    **reader_options: Any,
) -> None:
    """Print the nearest rows of INDEX for each query, nearest first.

    QUERIES are features in any format that `build` reads, VIEW=FILE for one view of a cross-modal
    index, photos, or - for JSON Lines on standard input, each answered on arrival. A line is a list
    of numbers, {"VIEW": [numbers]}, {"id": ID}, {"photo": "PATH"} or {"text": "WORDS"}.
    --text, --id and --label can be repeated.

    \b
      streamhash search photos.idx --text "a red bus" --where "width >= 1000"
      streamhash search photos.idx some.jpg --html hits.html
      streamhash search shop.idx queries.npy -k 10 --columns title,price
      streamhash search wiki.idx text=queries.npy --label music
    """
    if bool(inputs or texts) == bool(ids):
        raise click.UsageError("Pass either QUERIES or --text, or --id.")
    if inputs == ("-",):
        reject_options("to queries on standard input", html=html, text=texts)
    index = streamhash.open(path)
    reader = QueryReader(index, **reader_options)
    _check_options(reader, ids, recall, no_rescore, radius, statistics)
    column_names = parse_column_names(index, columns)
    filters = drop_unset(where=where, labels=_resolve_labels(index, labels), ids=_read_id_file(index, among))
    searcher = _BatchSearcher(
        index,
        k,
        radius,
        rescore=not no_rescore,
        common_options=filters | drop_unset(columns=column_names, threads=threads),
        top_k_options=drop_unset(recall=recall, client=client),
    )
    writer = _HitWriter(printer, column_names, max_retained_queries=_MAX_HTML_QUERIES if html else 0)
    if inputs == ("-",):
        _answer_standard_input(reader, searcher, writer)
    elif ids:
        _answer_batches([QueryBatch("ids", parse_id_arguments(index, ids), ids)], searcher, writer, html)
    else:
        batches = reader.iterate_batches(inputs, texts, max(1, _MAX_HITS_PER_BATCH // k))
        _answer_batches(batches, searcher, writer, html)
    if statistics:
        counts = (f"{name.replace('_', ' ')}: {count:,}" for name, count in searcher.statistics.items())
        print_diagnostic(", ".join([f"queries: {writer.query_count:,}", *counts]))


def _check_options(
    reader: QueryReader,
    ids: tuple[str, ...],
    recall: float | None,
    no_rescore: bool,
    radius: int | None,
    statistics: bool,
) -> None:
    options.check_bit_order(reader.codes, reader.bit_order)
    if reader.codes:
        reject_options("to codes", id=ids)
    else:
        reject_options("without --codes", radius=radius)
    if radius is not None:
        reject_options("to --radius, which is exact", recall=recall)
        warn_no_effect("with --radius", k=is_option_set("k"), statistics=statistics)
    if reader.codes or not reader.index.has_vectors:
        warn_no_effect("here: this search ranks by code in any case", no_rescore=no_rescore)
    elif no_rescore:
        reject_options("to a ranking by code alone", recall=recall)
    if ids:
        encoders = {"encoder": reader.encoder, "text_encoder": reader.text_encoder, "device": reader.device}
        warn_no_effect("with --id, which needs no encoder", **encoders)


def _resolve_labels(index: Index, labels: Sequence[str]) -> list[str] | None:
    """Add the NFC and NFD form of each label: keyboards and file systems differ in which they produce."""
    if not labels:
        return None
    forms = {unicodedata.normalize(form, label) for label in labels for form in ("NFC", "NFD")}
    variants = sorted({*labels, *forms})
    if not index.count_rows(labels=variants):
        print_diagnostic(f"warning: no row has the label {' or '.join(map(repr, labels))}.")
    return variants


def _read_id_file(index: Index, path: str | None) -> np.ndarray | None:
    if path is None:
        return None
    from streamhash.readers.ids import open_ids

    return open_ids(path, None, index.id_type)[:]


@dataclass
class _BatchSearcher:
    """Calls the Index method for each kind of batch, and sums the search statistics."""

    index: Index
    k: int
    radius: int | None
    rescore: bool
    common_options: dict[str, Any]
    top_k_options: dict[str, Any]
    statistics: dict[str, int] = field(default_factory=dict)

    def search_batch(self, batch: QueryBatch) -> Iterator[Hits | RadiusHits]:
        if self.radius is not None and batch.kind == "codes":
            yield from self.index.iter_within(batch.values, self.radius, **self.common_options)
            return
        keywords = self.common_options | self.top_k_options
        if batch.kind == "codes":
            hits = self.index.search_codes(batch.values, self.k, **keywords)
        elif batch.kind == "ids":
            hits = self.index.search_ids(batch.values, self.k, rescore=self.rescore, **keywords)
        else:
            hits = self.index.search(batch.values, self.k, rescore=self.rescore, **keywords)
        if hits.statistics is not None:
            for name, count in hits.statistics._asdict().items():
                self.statistics[name] = self.statistics.get(name, 0) + count
        yield hits


class _HitWriter:
    """Numbers the queries and prints their hits. Retains those of the first queries for an HTML page."""

    def __init__(self, printer: Printer, column_names: list[str] | None, max_retained_queries: int) -> None:
        self.printer = printer
        self.query_count = 0
        self.retained_ids: list[np.ndarray] = []
        self.retained_distances: list[np.ndarray] = []
        self._column_names = column_names
        self._field_names = [*_HIT_FIELD_NAMES, *(column_names or ())]
        self._max_retained_queries = max_retained_queries

    def write_hits(self, hits: Hits | RadiusHits) -> None:
        if self.printer.format == "jsonl":
            self.printer.write_json_lines(self._iterate_records(hits))
        else:
            self.printer.write_rows(self._field_names, self._iterate_rows(hits))
        if self.query_count < self._max_retained_queries:
            self.retained_ids.extend(hits.ids)
            self.retained_distances.extend(hits.distances)
        self.query_count += len(hits.ids)

    def write_error(self, message: str) -> None:
        if self.printer.format == "jsonl":
            self.printer.write_json_lines([{"query": self.query_count, "error": message}])
        self.query_count += 1

    def write_header_if_empty(self) -> None:
        self.printer.write_rows(self._field_names, ())

    def _iterate_records(self, hits: Hits | RadiusHits) -> Iterator[dict[str, Any]]:
        for row, (ids, distances) in enumerate(zip(hits.ids, hits.distances, strict=True)):
            record = {"query": self.query_count + row, "ids": ids.tolist(), "distances": distances.tolist()}
            if self._column_names is not None:
                record["columns"] = {
                    name: convert_to_json_value(values[row]) for name, values in hits.columns.items()
                }
            yield record

    def _iterate_rows(self, hits: Hits | RadiusHits) -> Iterator[tuple[object, ...]]:
        for record in self._iterate_records(hits):
            columns = record.get("columns", {}).values()
            for rank, (distance, *values) in enumerate(
                zip(record["distances"], record["ids"], *columns, strict=True), 1
            ):
                # Seven digits are all that a float32 distance has.
                yield (
                    record["query"],
                    rank,
                    float(f"{distance:.7g}") if type(distance) is float else distance,
                    *values,
                )


def _answer_batches(
    batches: Iterable[QueryBatch], searcher: _BatchSearcher, writer: _HitWriter, html_path: str | None
) -> None:
    query_names = None
    for batch in batches:
        query_names = batch.names  # named queries always form a single batch
        for hits in searcher.search_batch(batch):
            writer.write_hits(hits)
    writer.write_header_if_empty()
    if html_path is not None:
        retained_hits = streamhash.Hits(writer.retained_ids, writer.retained_distances)  # type: ignore[arg-type]
        streamhash.search_page(html_path, searcher.index, retained_hits, query_names)


def _answer_standard_input(reader: QueryReader, searcher: _BatchSearcher, writer: _HitWriter) -> None:
    """Write one record per nonblank line, also for an invalid one, so that a caller can wait for each."""
    has_failed = False
    for line_number, line in enumerate(sys.stdin.buffer, 1):
        if not line.strip():
            continue
        try:
            reader.index.refresh()
            for hits in searcher.search_batch(reader.parse_line(line)):
                writer.write_hits(hits)
        except InputError as error:
            has_failed = True
            print_diagnostic(f"error: standard input, line {line_number}: {error}")
            writer.write_error(str(error))
        sys.stdout.flush()
    if has_failed:
        raise click.exceptions.Exit(1)
