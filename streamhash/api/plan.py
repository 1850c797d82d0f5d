"""plan_deduplication: which row of each group of duplicates to keep."""

from __future__ import annotations

from typing import TYPE_CHECKING

from streamhash.api.arguments import Filter, PathArgument
from streamhash.api.deduplication.groups import find_view_groups
from streamhash.api.index import Index, resolve_index
from streamhash.duplicates.keep import KEEP_CHOICES, Keep, KeepPolicy
from streamhash.duplicates.signature import has_signatures
from streamhash.errors import InputError
from streamhash.runtime.executor import Client, use_client
from streamhash.search.results import convert_ids_to_arrow
from streamhash.store.schema import PHOTOS_KEY

if TYPE_CHECKING:
    import pyarrow as pa


def plan_deduplication(
    index: Index | PathArgument,
    keep: Keep | None = None,
    *,
    max_distance: float | None = None,
    radius: int | None = None,
    where: Filter | None = None,
    threads: int | None = None,
    client: Client | None = None,
) -> pa.Table:
    """Return a table with a row for each member of a group of duplicates. Nothing is deleted.

    The columns are `group`, `id`, `keep` and `distance` (to the kept row, which is first in its group). A
    photo index adds `match`, `width`, `height`, `file_size` and `reclaimable_bytes`. The schema's metadata
    has the `max_distance` that was used. The other arguments are those of `Index.duplicates`.

    Args:
        keep: "largest" (most pixels, then most bytes), "oldest" (taken, or else modified) or "first" (added).
            The default is "largest" for photos, and otherwise "first".
    """
    import pyarrow as pa

    view = resolve_index(index).view
    snapshot = view.snapshot
    is_photo_index = has_signatures(snapshot)
    if keep is None:
        keep = "largest" if is_photo_index else "first"
    if not isinstance(keep, str) or keep not in KEEP_CHOICES:
        raise InputError(f"keep must be 'largest', 'oldest' or 'first', got {keep!r}.")
    has_files = snapshot.id_type is str and (is_photo_index or PHOTOS_KEY in snapshot.user_metadata)
    policy = KeepPolicy(snapshot, keep, has_files)
    with use_client(client):
        groups = find_view_groups(view, radius, max_distance, where, policy, threads)
    if has_files:
        is_listed, _ = policy.inspect_files(groups)
        groups = groups.select_members(is_listed)

    kept_addresses = groups.get_kept_addresses()
    is_kept = groups.row_addresses == kept_addresses
    columns = {
        "group": groups.get_group_ids(),
        "id": convert_ids_to_arrow(snapshot.read_ids(groups.row_addresses)),
        "keep": is_kept,
        "distance": groups.distances,
    }
    if is_photo_index:
        from streamhash.duplicates.by_photo import convert_matches_to_arrow, match_stored_photos

        matches = match_stored_photos(snapshot, kept_addresses, groups.row_addresses)
        if radius is None and max_distance is None:
            matches = matches.clip(1)  # every member was verified, or has the same embedding
        columns["match"] = convert_matches_to_arrow(matches, is_kept)
        names = [name for name in ("width", "height", "file_size") if name in snapshot.column_names]
        columns |= zip(names, snapshot.take_columns(groups.row_addresses, names).columns, strict=True)
        if has_files:
            columns["reclaimable_bytes"] = policy.inspect_files(groups)[1]
    return pa.table(columns, metadata={"max_distance": repr(groups.max_distance)})
