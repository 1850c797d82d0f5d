"""Self-contained HTML pages of thumbnails: search results, duplicate groups and the items behind bits."""

from __future__ import annotations

import base64
import io
import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from importlib.resources import files
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from streamhash.errors import InputError, import_extra
from streamhash.io import disk
from streamhash.photos.access import is_photo_id, open_photo
from streamhash.photos.containers import split_member_id
from streamhash.photos.decode import BadImageError
from streamhash.runtime.threads import get_core_count, run_threads

if TYPE_CHECKING:
    import pyarrow as pa

    from streamhash.api.arguments import Id, PathArgument
    from streamhash.api.explain import BitItems
    from streamhash.api.index import Index
    from streamhash.search.results import Hits

_MAX_CARDS = 3000  # at about 8 kB each; browsers are slow with many more
_MAX_SECTION_CARDS = 200
_THUMBNAIL_PIXELS = 200
_MATCH_DESCRIPTIONS = {
    "identical": "identical bytes",
    "copy": "copy",
    "similar": "only similar",
    None: "duplicate",
}


@dataclass(frozen=True)
class _Card:
    id: Id
    details: list[str]
    is_highlighted: bool = False


@dataclass(frozen=True)
class _Section:
    title: str
    cards: list[_Card]
    omitted_count: int
    is_empty: bool = False


class _Thumbnail(NamedTuple):
    jpeg: str  # base64
    link: str
    name: str


def search_page(
    file: PathArgument, index: Index, hits: Hits, queries: Sequence[object] | str | None = None
) -> None:
    """Write a page with a row of hits per query. `queries` names them: photo paths, texts or ids."""
    names = [queries] if isinstance(queries, str | os.PathLike) else queries
    if names is not None and len(names) != len(hits.ids):
        raise InputError(
            f"queries has {len(names):,} names for {len(hits.ids):,} queries. Pass one for each."
        )

    def create_query_section(query_index: int) -> _Section:
        name = f"Query {query_index}" if names is None else str(names[query_index])
        title = os.path.basename(name) if is_photo_id(name) else name
        section = _create_section(
            index, title, hits.ids[query_index], hits.distances[query_index], "distance"
        )
        if is_photo_id(name):
            section.cards.insert(0, _Card(name, ["the query"], is_highlighted=True))
        return section

    sections = map(create_query_section, range(len(hits.ids)))
    _write_page(file, f"Search of {index.path.name}", sections, len(hits.ids), "Queries")


def duplicates_page(file: PathArgument, index: Index, groups: Sequence[Sequence[Id]] | pa.Table) -> None:
    """Write a page with a row per group, from `index.duplicates` or from `plan_deduplication`.

    A plan shows the kept file first, with sizes and the space to be saved.
    """
    title = f"Duplicates in {index.path.name}"
    if not hasattr(groups, "schema"):
        sections = (
            _create_section(index, f"Group {number} ({len(ids):,} items)", ids)
            for number, ids in enumerate(groups, 1)
        )
        _write_page(file, title, sections, len(groups), "Groups")
        return
    plan: pa.Table = groups
    offsets = [*np.flatnonzero(np.diff(plan["group"].to_numpy(), prepend=-1)).tolist(), len(plan)]
    note = f"Removing all but the kept files would save {_format_bytes(_sum_reclaimable_bytes(plan))}."
    _write_page(
        file,
        title,
        _iter_plan_sections(plan, offsets),
        len(offsets) - 1,
        "Groups",
        note * ("reclaimable_bytes" in plan.column_names),
    )


def bits_page(file: PathArgument, index: Index, bits: Sequence[BitItems]) -> None:
    """Write a page with a row per bit, from the result of `explain_bits`."""
    sections = (
        _create_section(
            index, f"Bit {bit.bit} (set in {bit.count:,} rows)", bit.ids, bit.activations, "activation"
        )
        for bit in bits
    )
    _write_page(file, f"Bits of {index.path.name}", sections, len(bits), "Bits")


def check_page_name(file: PathArgument) -> Path:
    """Refuse any name but that of an HTML file, so that a mistyped command cannot overwrite a photo."""
    if Path(file).suffix.lower() not in (".html", ".htm"):
        raise InputError(f"Cannot write a page to {file}. End the name with .html.")
    return Path(file).expanduser()


def _create_section(
    index: Index,
    title: str,
    ids: Sequence[Id] | np.ndarray,
    values: np.ndarray | None = None,
    value_name: str = "",
) -> _Section:
    shown_ids = [item.item() if isinstance(item, np.generic) else item for item in ids[:_MAX_SECTION_CARDS]]
    cards = [
        _Card(
            row_id,
            ["" if values is None else f"{value_name} {values[rank]:.4g}", _format_labels(index, row_id)],
        )
        for rank, row_id in enumerate(shown_ids)
    ]
    return _Section(title, cards, len(ids) - len(cards), not cards)


def _format_labels(index: Index, row_id: Id) -> str:
    """A query photo is not in the index. A label `dir/` is left out beside the label `dir`."""
    names = list(map(str, index.get([row_id], columns=None).labels[0])) if row_id in index else []
    return ", ".join(name for name in names if not (name.endswith("/") and name[:-1] in names))


def _iter_plan_sections(plan: pa.Table, offsets: list[int]) -> Iterator[_Section]:
    for number, (start, stop) in enumerate(pairwise(offsets), 1):
        group = plan[start:stop]
        title = f"Group {number} ({len(group):,} items"
        if byte_count := _sum_reclaimable_bytes(group):
            title += f", {_format_bytes(byte_count)} to save"
        cards = [_create_plan_card(row) for row in group[:_MAX_SECTION_CARDS].to_pylist()]
        yield _Section(f"{title})", cards, len(group) - len(cards))


def _create_plan_card(row: dict[str, Any]) -> _Card:
    status = (
        "keep" if row["keep"] else f"{_MATCH_DESCRIPTIONS[row.get('match')]}, distance {row['distance']:.3g}"
    )
    sizes = [f"{row['width']} \N{MULTIPLICATION SIGN} {row['height']}"] if row.get("width") else []
    if row.get("file_size") is not None:
        sizes.append(_format_bytes(row["file_size"]))
    saves_nothing = not row["keep"] and row.get("reclaimable_bytes") == 0
    details = [status, ", ".join(sizes), "a link or a missing file: saves no space" * saves_nothing]
    row_id = os.fsdecode(row["id"]) if isinstance(row["id"], bytes) else row["id"]
    return _Card(row_id, details, is_highlighted=row["keep"])


def _sum_reclaimable_bytes(plan: pa.Table) -> int:
    return int(plan["reclaimable_bytes"].to_numpy().sum()) if "reclaimable_bytes" in plan.column_names else 0


def _format_bytes(byte_count: int) -> str:
    from dask.utils import format_bytes

    return format_bytes(byte_count)


def _create_thumbnail(photo_id: str) -> _Thumbnail | None:
    try:
        image = open_photo(photo_id, _THUMBNAIL_PIXELS)
    except BadImageError as error:  # the card then shows only its id
        logging.getLogger("streamhash").debug("No thumbnail: %s", error)
        return None
    image.thumbnail((_THUMBNAIL_PIXELS, _THUMBNAIL_PIXELS))
    image.save(jpeg := io.BytesIO(), "JPEG", quality=85)
    path, _ = split_member_id(photo_id) or (photo_id, "")
    link = Path(path).absolute().as_uri()
    return _Thumbnail(base64.b64encode(jpeg.getvalue()).decode(), link, os.path.basename(photo_id))


def _write_page(
    file: PathArgument,
    title: str,
    sections: Iterable[_Section],
    section_count: int,
    noun: str,
    note: str = "",
) -> None:
    path = check_page_name(file)
    shown_sections = []
    card_count = 0
    for section in sections:
        shown_sections.append(section)
        card_count += len(section.cards) + 1
        if card_count >= _MAX_CARDS:
            break
    summary = f"{noun}: {section_count:,}"
    if len(shown_sections) < section_count:
        summary += f", of which {len(shown_sections):,} are shown"

    photo_ids = {str(card.id) for section in shown_sections for card in section.cards if is_photo_id(card.id)}
    thumbnails: dict[str, _Thumbnail | None] = {}
    run_threads(
        lambda item: thumbnails.update({item: _create_thumbnail(item)}), list(photo_ids), get_core_count()
    )
    template_text = files("streamhash.photos").joinpath("page.html").read_text("utf-8")
    template = import_extra("jinja2", "images").Template(template_text, autoescape=True, trim_blocks=True)
    page = template.render(
        title=title, summary=summary, note=note, sections=shown_sections, thumbnails=thumbnails
    )
    with disk.write_atomically(path) as temporary_path, disk.translate_os_errors("write", path):
        temporary_path.write_text(
            page, "utf-8", "backslashreplace"
        )  # undecodable bytes of a name become escapes
