"""The serve command."""

import re
from contextlib import closing, suppress

import click

import streamhash
from streamhash.cli import options
from streamhash.cli.options import drop_unset
from streamhash.errors import import_extra

_TOKEN = re.compile(r"[A-Za-z0-9._~-]+")  # valid in a URL, a header and a cookie without escaping


def _check_token(_: click.Context, __: click.Parameter, token: str | None) -> str | None:
    if token is not None and not _TOKEN.fullmatch(token):
        raise click.BadParameter("it must consist of ASCII letters, digits and the characters . _ ~ -")
    return token


@click.command(short_help="Serve a search page and an HTTP API.")
@options.index_argument
@click.option(
    "--host",
    default="127.0.0.1",
    show_default=True,
    help="Address to listen on. Any address other than loopback requires a token.",
)
@click.option(
    "--port", type=click.IntRange(0, 65535), default=8000, show_default=True, help="0 selects a free port."
)
@click.option(
    "--token",
    envvar="STREAMHASH_TOKEN",
    show_envvar=True,
    callback=_check_token,
    help="Require this token.  [default: none on loopback, else generated]",
)
@click.option(
    "--ids-are-photos", is_flag=True, help="Show photos for an index of features whose ids are image paths."
)
@options.encoder_options
@options.threads_option
@options.memory_option
def serve(
    path: str,
    host: str,
    port: int,
    token: str | None,
    ids_are_photos: bool,
    threads: int | None,
    **encoder_options: str | None,
) -> None:
    """Serve INDEX read-only until Ctrl-C, and print the address of its search page.

    Each request is answered from the latest commit. /openapi.json describes the HTTP API.

    \b
      streamhash serve photos.idx
    """
    for module in ("starlette", "uvicorn", "msgspec"):
        import_extra(module, "server")
    from streamhash.server.app import Server
    from streamhash.server.photos import PhotoOptions

    index = streamhash.open(path)
    photo_options = PhotoOptions(**drop_unset(**encoder_options), ids_are_photos=ids_are_photos)
    server = Server(index, host, port, token=token, photo_options=photo_options, search_thread_count=threads)
    with closing(server), suppress(KeyboardInterrupt):  # Ctrl-C is the normal way to stop a server
        print(server.url, flush=True)
        server.run()
