"""The command group and entry point: converts log records and exceptions to messages and exit statuses."""

import atexit
import gc
import io
import logging
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import click

from streamhash.cli.commands import build, duplicates, evaluate, maintenance, rows, search, serve
from streamhash.cli.output import print_diagnostic
from streamhash.errors import StreamhashError

_EXIT_FAILURE = 1
_EXIT_INTERRUPTED = 130  # 128 + SIGINT
_EXIT_BROKEN_PIPE = 141  # 128 + SIGPIPE


class _CommandGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        """List the commands in registration order rather than alphabetically."""
        return list(self.commands)

    def invoke(self, ctx: click.Context) -> None:
        """Run a command, and convert any exception to one message and an exit status."""
        try:
            with _redirect_diagnostics():
                super().invoke(ctx)
            sys.stdout.flush()
            return
        except click.ClickException, click.exceptions.Exit:
            raise
        except BrokenPipeError:
            exit_status = _EXIT_BROKEN_PIPE
        except KeyboardInterrupt:
            print_diagnostic("interrupted. The index is at its last commit; run the command again to resume.")
            exit_status = _EXIT_INTERRUPTED
        except Exception as error:
            if os.environ.get("STREAMHASH_TRACEBACK"):
                raise
            print_diagnostic(f"error: {_format_error(error)}")
            exit_status = _EXIT_FAILURE
        _discard_unwritable_output()
        ctx.exit(exit_status)


class _DiagnosticHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        print_diagnostic(prefix + record.getMessage())


@contextmanager
def _redirect_diagnostics() -> Iterator[None]:
    """Print the library's log records from INFO up, and Python warnings, as one-line diagnostics."""
    logger = logging.getLogger("streamhash")
    previous_level = logger.level
    handler = _DiagnosticHandler()
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print_diagnostic(f"warning: {message}")
            yield
    finally:
        logger.setLevel(previous_level)
        logger.removeHandler(handler)


def _format_error(error: Exception) -> str:
    if isinstance(error, StreamhashError | OSError):
        return str(error)
    if isinstance(error, MemoryError):
        return "Out of memory. Lower --memory, or request fewer results."
    return f"{type(error).__name__}: {error}. Set STREAMHASH_TRACEBACK=1 for a traceback."


def _discard_unwritable_output() -> None:
    """Redirect standard output to the null device if it cannot be flushed.

    The failure has been reported already, and the interpreter would report it again at exit.
    """
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


@click.group(
    cls=_CommandGroup,
    commands=[
        build.build,
        search.search,
        serve.serve,
        duplicates.duplicates,
        duplicates.graph,
        build.sync,
        build.create,
        build.add,
        rows.update,
        rows.delete,
        rows.list_rows,
        rows.export,
        evaluate.evaluate,
        evaluate.compare,
        evaluate.bits,
        maintenance.info,
        maintenance.verify,
        maintenance.compact,
        maintenance.refit,
        build.fit,
        build.ingest,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="streamhash")
def commands() -> None:
    """Index millions of images, search them by image or text, and find duplicates.

    \b
      streamhash build photos.idx features.zarr --metric cosine
      streamhash search photos.idx queries.npy -k 10

    Results go to standard output, as a table on a terminal and as JSON Lines otherwise.
    `streamhash COMMAND --help` describes each command.
    """


def _skip_final_garbage_collection() -> None:
    """The collections during interpreter shutdown take a tenth of the time of a search process."""
    if "torch" not in sys.modules:  # its extension modules would report the uncollected objects as leaks
        gc.freeze()


def main(arguments: Sequence[str] | None = None) -> None:
    # Arrow's default allocator retains freed memory, which would exceed a small --memory budget.
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    atexit.register(_skip_final_garbage_collection)
    sys.stdout = sys.stdout or io.StringIO()  # None if the caller closed the descriptor
    commands.main(arguments, prog_name="streamhash")
