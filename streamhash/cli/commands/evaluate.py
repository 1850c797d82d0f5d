"""Commands that evaluate an index, its codes, or the methods that make them."""

from typing import TYPE_CHECKING, Any

import click

import streamhash
from streamhash.cli import options
from streamhash.cli.arguments import parse_feature_arguments
from streamhash.cli.options import drop_unset, warn_no_effect
from streamhash.cli.output import Printer, escape_for_terminal
from streamhash.cli.queries import QueryReader
from streamhash.limits import MAX_K

if TYPE_CHECKING:
    from streamhash.runtime.executor import Client


def _check_plot_path(_: click.Context, __: click.Parameter, path: str | None) -> str | None:
    """Fail before the work starts if the plot cannot be saved."""
    if path is not None:
        from streamhash.errors import import_extra
        from streamhash.evaluation.plots import validate_plot_path

        validate_plot_path(path)
        import_extra("matplotlib", "plots")
    return path


def _split_names(_: click.Context, __: click.Parameter, value: str | None) -> list[str] | None:
    return None if value is None else value.lower().replace(",", " ").split()


def _split_integers(
    context: click.Context, parameter: click.Parameter, value: str | None
) -> list[int] | None:
    words = _split_names(context, parameter, value)
    return None if words is None else [click.INT(word, parameter, context) for word in words]


_plot_option = click.option(
    "--plot", metavar="FILE", callback=_check_plot_path, help="Draw the curves in a .png, .svg or .pdf file."
)


@click.command(short_help="Measure recall and, with labels, mAP on your own queries.")
@options.index_argument
@click.argument("inputs", metavar="QUERIES...", nargs=-1, required=True)
@options.k_option("Number of neighbors that recall counts.")
@options.recall_option
@options.where_option
@options.ids_option
@options.label_options
@click.option("--row-labels", metavar="FILE", help="Classes of the stored rows, if the index has none.")
@click.option(
    "--top",
    metavar="N",
    type=click.IntRange(1, MAX_K),
    multiple=True,
    help="Depths for mAP@N and precision.  [default: 100, 500, 1000]",
)
@_plot_option
@options.codes_options
@options.encoder_options
@options.resource_options
def evaluate(
    path: str,
    inputs: tuple[str, ...],
    k: int,
    recall: float | None,
    where: str | None,
    ids: str | None,
    labels: str | None,
    class_names: str | None,
    row_labels: str | None,
    top: tuple[int, ...],
    plot: str | None,
    client: Client | None,
    printer: Printer,
    **reader_options: Any,
) -> None:
    """Measure INDEX on QUERIES: recall against exact search, bit balance and distinct codes.

    With the queries' --labels, also tie-aware mAP, mAP@N, top-N precision and precision-recall curves.
    --ids is used only to join a table of labels.

    \b
      streamhash evaluate photos.idx queries.npy
      streamhash evaluate wiki.idx image=a.npy text=b.npy --labels test.csv --plot curves.png
    """
    from streamhash.readers.labels import read_feature_labels

    options.check_bit_order(reader_options["codes"], reader_options["bit_order"])
    index = streamhash.open(path)
    queries: Any = parse_feature_arguments(inputs)
    if not isinstance(queries, dict):  # named inputs are views, or several query sets for one view
        queries = QueryReader(index, **reader_options).open_batch(inputs).values
        if isinstance(queries, dict) and (index.model is None or len(index.model.view_dimensions) == 1):
            (queries,) = queries.values()
    query_labels = None
    if labels or class_names:
        query_labels = read_feature_labels(queries, ids, labels, class_names)
    else:
        warn_no_effect("without --labels", ids=ids, row_labels=row_labels, top=top)
    parameters = drop_unset(recall=recall, where=where, top=top or None, row_labels=row_labels, client=client)
    report = streamhash.evaluate(
        index, queries, query_labels, k=k, codes=reader_options["codes"], **parameters
    )
    if report.recall is None:
        warn_no_effect("in a search by codes alone", recall=recall)
    if printer.format == "table":
        print("\n".join(map(escape_for_terminal, str(report).split("\n"))))
    else:
        printer.write_record(report)
    if plot:
        report.plot(plot)


@click.command(short_help="Compare methods and code lengths on your own data.")
@click.argument("inputs", metavar="FEATURES...", nargs=-1, required=True)
@click.option("--queries", metavar="FILE", help="Query features.  [default: held-out rows]")
@options.ids_option
@options.label_options
@click.option("--query-labels", metavar="FILE", help="Classes of the queries.")
@click.option(
    "--methods",
    metavar="NAMES",
    callback=_split_names,
    help="Some of itq,ksph,mesh.  [default: all; mesh needs labels]",
)
@click.option("--bits", metavar="COUNTS", callback=_split_integers, help="Code lengths.  [default: 16,32,64]")
@options.metric_option
@options.k_option("Number of neighbors that recall counts.")
@click.option("--max-rows", type=click.IntRange(1), help="Size of the sample.  [default: 100000]")
@options.class_vectors_option
@options.seed_option
@_plot_option
@options.resource_options
def compare(
    inputs: tuple[str, ...],
    queries: str | None,
    ids: str | None,
    labels: str | None,
    class_names: str | None,
    query_labels: str | None,
    plot: str | None,
    printer: Printer,
    **parameters: Any,
) -> None:
    """Fit each method and code length on FEATURES, and measure search by codes alone on held-out queries.

    Prints mAP (with labels), neighbor recall, bytes per row, and fit and query time.

    \b
      streamhash compare features.npy --labels classes.txt --bits 16,32,64 --plot curves.png
    """
    from streamhash.readers.labels import read_feature_labels

    features = parse_feature_arguments(inputs)
    if labels or class_names:
        parameters["labels"] = read_feature_labels(features, ids, labels, class_names)
    else:
        warn_no_effect("without --labels", ids=ids)
    parameters["query_labels"] = query_labels
    if queries and query_labels and class_names:
        parameters["query_labels"] = read_feature_labels(queries, None, query_labels, class_names)
    comparison = streamhash.compare(features, queries, **drop_unset(**parameters))
    if printer.format == "table":
        print(comparison)
    else:
        printer.write_rows(list(comparison[0]), [list(result.values()) for result in comparison])
    if plot:
        comparison.plot(plot)


@click.command(short_help="List the rows that activate the bits of a KSpH index.")
@options.index_argument
@click.argument("bit_indices", metavar="[BIT]...", type=click.IntRange(0), nargs=-1)
@options.k_option("Rows per bit.")
@options.html_option
@options.resource_options
def bits(
    path: str, bit_indices: tuple[int, ...], k: int, html: str | None, client: Client | None, printer: Printer
) -> None:
    """For each BIT of a KSpH index, counted from 0, list the rows that activate it most. No BIT means all.

    \b
      streamhash bits photos.idx 3 17 --html bits.html
    """
    index = streamhash.open(path)
    explanations = streamhash.explain_bits(index, bit_indices or None, k, client=client)
    for items in explanations:
        ids = items.ids.tolist()
        activations = items.activations.tolist()
        if printer.format == "jsonl":
            printer.write_json_lines(
                [{"bit": items.bit, "rows": items.count, "ids": ids, "activations": activations}]
            )
        else:
            ranked = enumerate(zip(activations, ids, strict=True), 1)
            printer.write_rows(
                ("bit", "rank", "activation", "id"), ((items.bit, rank, *row) for rank, row in ranked)
            )
    if html:
        streamhash.bits_page(html, index, explanations)
