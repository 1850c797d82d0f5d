"""Matplotlib figures, and plot files that replace only earlier plots."""

import io
import os
from pathlib import Path
from typing import TYPE_CHECKING

from streamhash.errors import InputError, import_extra
from streamhash.io import disk

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_FORMATS = ("png", "svg", "pdf")
_CREATOR = "streamhash evaluation plot"  # stored as metadata, in plain text in every format
_MAX_PLOT_BYTES = 16 << 20
_PANEL_SIZE = (4.5, 3.8)  # inches


def create_figure(panel_count: int) -> Figure:
    """Return a figure with one row of `panel_count` axes."""
    width, height = _PANEL_SIZE
    figure = import_extra("matplotlib.figure", "plots").Figure(
        (width * panel_count, height), layout="constrained"
    )
    figure.subplots(1, panel_count)
    return figure


def validate_plot_path(path: str | os.PathLike[str]) -> Path:
    """Return the expanded path, or raise InputError if saving there would fail or destroy another file."""
    path = Path(path).expanduser()
    if path.suffix.lower().removeprefix(".") not in _FORMATS:
        raise InputError(f"Cannot save a plot as {path}. The name must end with .png, .svg or .pdf.")
    if not path.parent.is_dir():
        raise InputError(f"The directory of {path} does not exist. Create it first.")
    if os.path.lexists(path) and not _is_replaceable(path):
        raise InputError(f"{path} exists and is not a streamhash plot. Remove it, or choose another path.")
    return path


def save_figure(figure: Figure, path: str | os.PathLike[str]) -> None:
    path = validate_plot_path(path)
    contents = io.BytesIO()
    figure.savefig(contents, format=path.suffix.lower()[1:], dpi=120, metadata={"Creator": _CREATOR})
    with disk.write_atomically(path) as temporary_path:
        disk.create_file(temporary_path)
        disk.write_file(temporary_path, 0, contents.getvalue())
        disk.sync_file(temporary_path)


def _is_replaceable(path: Path) -> bool:
    if not path.is_file():
        return False
    with disk.translate_os_errors("read", path), path.open("rb") as file:
        contents = file.read(_MAX_PLOT_BYTES)
    return not contents or _CREATOR.encode() in contents
