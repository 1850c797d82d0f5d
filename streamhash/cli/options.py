"""Options that several commands share, and checks for options that do not apply."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import click

from streamhash.cli.output import FORMATS, Printer, print_diagnostic
from streamhash.errors import StreamhashError, import_extra
from streamhash.limits import MAX_BITS, MAX_K

if TYPE_CHECKING:
    from streamhash.runtime.executor import Client

type CommandFunction = Callable[..., None]
type Decorator = Callable[[CommandFunction], CommandFunction]

_CONNECT_TIMEOUT_SECONDS = 10


def combine_options(*decorators: Decorator) -> Decorator:
    def apply_decorators(command: CommandFunction) -> CommandFunction:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply_decorators


def drop_unset(**options: object) -> dict[str, Any]:
    """Return the options that are not None, so that the others keep the defaults of the API."""
    return {name: value for name, value in options.items() if value is not None}


def _list_set_flags(options: dict[str, object]) -> list[str]:
    return [
        f"-{name}" if len(name) == 1 else f"--{name.replace('_', '-')}"
        for name, value in options.items()
        if value is not None and value is not False and value != ()
    ]


def reject_options(reason: str, **options: object) -> None:
    """Raise a usage error, "--NAME does not apply {reason}", if any of `options` is set."""
    if flags := _list_set_flags(options):
        raise click.UsageError(f"{flags[0]} does not apply {reason}.")


def warn_no_effect(reason: str, **options: object) -> None:
    """Print the warning "--NAME has no effect {reason}" for each of `options` that is set."""
    for flag in _list_set_flags(options):
        print_diagnostic(f"warning: {flag} has no effect {reason}.")


def is_option_set(parameter_name: str) -> bool:
    """Return whether the user passed this parameter of the running command, even at its default value."""
    source = click.get_current_context().get_parameter_source(parameter_name)
    return source is click.core.ParameterSource.COMMANDLINE


def check_bit_order(codes: bool, bit_order: str) -> None:
    if not codes:
        reject_options("without --codes", bit_order=bit_order != "big")
        warn_no_effect("without --codes", bit_order=is_option_set("bit_order"))


def _apply_memory_limit(context: click.Context, _: click.Parameter, size: str | None) -> None:
    if size is not None:
        from streamhash.runtime.memory import memory_limit

        context.with_resource(memory_limit(size))


@contextmanager
def _connect_to_scheduler(address: str) -> Iterator[Client]:
    """Yield a Dask client, and warn afterwards if the command submitted no task to it."""
    from streamhash.runtime.executor import has_run_tasks

    distributed = import_extra("distributed", "cluster")
    try:
        client = distributed.Client(address, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise StreamhashError(
            f"Cannot connect to a Dask scheduler at {address}: {error}. Start one, or omit --scheduler."
        ) from error
    with client:
        yield client
    warn_no_effect("here: all of the work ran in this process", scheduler=not has_run_tasks(client))


def _create_client(context: click.Context, _: click.Parameter, address: str | None) -> Client | None:
    return None if address is None else context.with_resource(_connect_to_scheduler(address))


def _check_html_path(_: click.Context, __: click.Parameter, path: str | None) -> str | None:
    if path is not None:
        from streamhash.photos.pages import check_page_name

        path = os.path.expanduser(path)
        check_page_name(path)
    return path


def k_option(help_text: str) -> Decorator:
    return click.option("-k", type=click.IntRange(1, MAX_K), default=10, show_default=True, help=help_text)


index_argument = click.argument("path", metavar="INDEX")
format_option = click.option(
    "--format",
    "printer",
    type=click.Choice(FORMATS),
    callback=lambda _, __, output_format: Printer(output_format),
    help="Output format.  [default: table on a terminal, else jsonl]",
)
memory_option = click.option(
    "--memory",
    metavar="SIZE",
    callback=_apply_memory_limit,
    expose_value=False,
    help="Memory budget, such as 4GB.  [default: 1GiB]",
)
scheduler_option = click.option(
    "--scheduler",
    "client",
    metavar="ADDRESS",
    callback=_create_client,
    help="Run on this Dask cluster, whose workers must see the same files.",
)
resource_options = combine_options(memory_option, scheduler_option, format_option)
threads_option = click.option(
    "--threads", type=click.IntRange(1), help="Number of search threads.  [default: all cores]"
)
html_option = click.option(
    "--html", metavar="FILE", callback=_check_html_path, help="Also write an HTML page of thumbnails."
)
where_option = click.option(
    "--where", metavar="FILTER", help='Only rows that match this SQL predicate, such as "price < 30".'
)
columns_option = click.option(
    "--columns",
    metavar="NAMES",
    multiple=True,
    help="Columns to output, separated by commas, or '*' for all.",
)
recall_option = click.option(
    "--recall",
    type=click.FloatRange(0, 1, min_open=True),
    help="Target fraction of the true neighbors; 1 is exact.  [default: 0.95]",
)
ids_option = click.option(
    "--ids", metavar="FILE", help="One id per row.  [default: the input's own ids, or row numbers]"
)
label_options = combine_options(
    click.option("--labels", metavar="FILE", help="Classes of each row. A table with ids is joined by id."),
    click.option("--class-names", metavar="FILE", help="Names of numbered classes, one per line."),
)
bit_order_option = click.option(
    "--bit-order",
    type=click.Choice(["big", "little"]),
    default="big",
    show_default=True,
    help="Bit order within a byte: big for numpy.packbits, little for FAISS's IndexLSH.",
)
codes_options = combine_options(
    click.option("--codes", is_flag=True, help="The input is packed codes, not features."), bit_order_option
)
encoder_options = combine_options(
    click.option("--encoder", metavar="NAME", help="Image or image-text encoder: a Hub name or a directory."),
    click.option("--text-encoder", metavar="NAME", help="Sentence encoder of a MESH photo index."),
    click.option(
        "--device", metavar="NAME", help="Device of the encoder: cpu, cuda, cuda:N or mps.  [default: auto]"
    ),
)
seed_option = click.option("--seed", type=click.IntRange(0), help="Random seed of the fit.  [default: 0]")
training_options = combine_options(
    click.option(
        "--method",
        type=click.Choice(["itq", "ksph", "mesh"]),
        help="itq for general use, ksph for sparse codes, mesh for several views.  [default: itq]",
    ),
    click.option("--bits", type=click.IntRange(1, MAX_BITS), help="Bits per code.  [default: from the data]"),
    seed_option,
)
metric_option = click.option(
    "--metric",
    type=click.Choice(["l2", "cosine", "ip"]),
    help="Distance metric; ip is 1 - dot product.  [default: l2; cosine for photos]",
)
vector_bits_option = click.option(
    "--vector-bits",
    type=click.IntRange(1, 8),
    help="Store vectors quantized to this many bits a value.  [default: exact]",
)
sample_queries_option = click.option(
    "--sample-queries",
    metavar="FILE",
    help="Typical queries, if their distribution differs from that of the rows.",
)
class_vectors_option = click.option(
    "--class-vectors", metavar="FILE", help="For MESH: class embeddings in GloVe format or .npy."
)
