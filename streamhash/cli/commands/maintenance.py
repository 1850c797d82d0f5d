"""Commands that inspect or maintain an index: info, verify, compact and refit."""

from typing import TYPE_CHECKING, Any

import click

import streamhash
from streamhash.cli import options
from streamhash.cli.options import drop_unset, reject_options
from streamhash.cli.output import Printer, print_diagnostic
from streamhash.limits import MAX_BITS

if TYPE_CHECKING:
    from streamhash.runtime.executor import Client


@click.command(short_help="Show the rows, columns, size and model of an index.")
@options.index_argument
@options.format_option
def info(path: str, printer: Printer) -> None:
    """Show the rows, columns, shards, bytes and model of INDEX, and the drift of its recent rows."""
    record = streamhash.open(path).info()
    printer.write_record(record)
    if record["drift"] and record["drift"]["drifted"]:
        can_refit = record["rescoring_rows"] and (record["model"] or {}).get("method") != "mesh"
        remedy = "Run `streamhash refit`." if can_refit else "Build a new index to fit them."
        print_diagnostic(f"warning: recent rows have drifted from the model's training rows. {remedy}")


@click.command(short_help="Check every byte of an index.")
@options.index_argument
@options.format_option
def verify(path: str, printer: Printer) -> None:
    """Verify every file of INDEX against its checksums. Names a corrupt file, and exits with status 1."""
    index = streamhash.Index(path)
    file_count = index.verify()
    printer.write_record({"index": path, "intact": True, "rows": len(index), "files": file_count})


@click.command(short_help="Reclaim the space of deleted rows.")
@options.index_argument
@options.resource_options
def compact(path: str, client: Client | None, printer: Printer) -> None:
    """Rewrite the shards of INDEX without deleted rows, and merge small ones. Searches can continue."""
    index = streamhash.open(path)
    with index.writer(client=client) as writer:
        initial_bytes = index.refresh().info()["bytes"]
        writer.compact()
    final_bytes = index.info()["bytes"]
    printer.write_record(
        {"index": path, "rows": len(index), "bytes": final_bytes, "freed": initial_bytes - final_bytes}
    )


@click.command(short_help="Fit a new model on the stored vectors of an index.")
@options.index_argument
@click.option("--method", type=click.Choice(["itq", "ksph"]), help="The new method.  [default: unchanged]")
@click.option("--bits", type=click.IntRange(1, MAX_BITS), help="Bits per code.  [default: unchanged]")
@options.seed_option
@click.option("--model", metavar="FILE", help="Use this model from `fit`, instead of fitting one.")
@options.sample_queries_option
@options.resource_options
def refit(
    path: str,
    model: str | None,
    sample_queries: str | None,
    client: Client | None,
    printer: Printer,
    **fit_options: Any,
) -> None:
    """Fit a new model on the stored vectors of INDEX, and encode every row again, in one commit."""
    arguments = drop_unset(**fit_options, sample_queries=sample_queries)
    if model is not None:
        reject_options("to a model that is already fitted", **fit_options)
        arguments["model"] = streamhash.load_model(model)
    index = streamhash.refit(path, **arguments, client=client)
    printer.write_record({"index": path, "rows": len(index), "bits": index.bits})
