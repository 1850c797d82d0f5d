"""Request and response types of the HTTP API, with its limits. The OpenAPI document is derived from them."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

MAX_JSON_BYTES = 2 << 20  # a vector of the maximum dimension, at 17 digits a value
MAX_IMAGE_BYTES = 32 << 20
MAX_IMAGE_PIXELS = 64_000_000  # as decoded: a JPEG is decoded at up to 1/8 scale
MAX_PLAN_BYTES = 16 << 20
MAX_K = 10_000
MAX_PAGE_SIZE = 1000
MAX_FILTER_LENGTH = 10_000
MAX_TEXT_LENGTH = 2000
MAX_PENDING_REQUESTS = 512
MAX_PENDING_ENCODINGS = 32
BODY_TIMEOUT_SECONDS = 60

type RowId = int | str
type Vector = Annotated[list[float], Meta(min_length=1)]
type ViewVectors = Annotated[dict[str, Vector], Meta(min_length=1)]
type Filter = Annotated[str, Meta(max_length=MAX_FILTER_LENGTH, description="An SQL predicate.")]
type Offset = Annotated[int, Meta(ge=0, le=2**32)]
type PageSize = Annotated[int, Meta(ge=1, le=MAX_PAGE_SIZE)]


class SearchRequest(Struct, forbid_unknown_fields=True):
    """Exactly one of `vector`, `text` and `id` is required. `columns` is a list of names, or "*"."""

    vector: Vector | ViewVectors | None = None
    text: Annotated[str, Meta(max_length=MAX_TEXT_LENGTH)] | None = None
    id: RowId | None = None
    k: Annotated[int, Meta(ge=1, le=MAX_K)] = 10
    recall: Annotated[float, Meta(gt=0, le=1)] | None = None
    where: Filter | None = None
    columns: tuple[str, ...] | str | None = None


class SearchResponse(Struct):
    """Hits, nearest first. An integer beyond 2^53 - 1 is a decimal string, here and in every response."""

    ids: list[RowId]
    distances: list[float]
    columns: dict[str, list[Any]]


class EmbedResponse(Struct):
    """The value to send as `vector` in a search."""

    vector: Vector | ViewVectors


class RowsParameters(Struct, forbid_unknown_fields=True):
    where: Filter | None = None
    offset: Offset = 0
    limit: PageSize = 100


class RowsResponse(Struct):
    """A page of rows in insertion order. `total` counts all rows that match the filter."""

    ids: list[RowId]
    columns: dict[str, list[Any]]
    total: int


class RowParameters(Struct, forbid_unknown_fields=True):
    id: str


class RowResponse(Struct):
    id: RowId
    labels: list[int | str]
    columns: dict[str, Any]


class ImageParameters(Struct, forbid_unknown_fields=True):
    id: str
    size: Literal["thumbnail", "large"] = "thumbnail"


class ColumnDescription(Struct):
    """`values` holds the most frequent values of a text or list column in a sample, if they repeat."""

    name: str
    type: Literal["boolean", "number", "date", "timestamp", "text", "list"]
    values: list[str]


class SchemaResponse(Struct):
    """The columns of the index, and the kinds of query that it supports."""

    name: str
    rows: int
    columns: list[ColumnDescription]
    has_photos: bool
    supports_text: bool
    supports_images: bool


class DuplicatesRequest(Struct, frozen=True, forbid_unknown_fields=True):
    keep: Literal["largest", "oldest", "first"] = "first"
    where: Filter | None = None
    max_distance: Annotated[float, Meta(ge=0)] | None = None


class JobParameters(Struct, forbid_unknown_fields=True):
    offset: Offset = 0
    limit: Annotated[int, Meta(ge=1, le=100)] = 20


class DuplicateGroup(Struct):
    """`size` counts all members. `members` holds the first ones, as rows of the plan."""

    group: int
    size: int
    members: list[dict[str, Any]]


class JobResponse(Struct):
    """The progress of a deduplication job and, when it has finished, a page of its groups."""

    job: str
    state: Literal["queued", "running", "finished"]
    stage: str = ""
    progress: float | None = None
    group_count: int = 0
    removable_rows: int = 0
    removable_bytes: int | None = None
    groups: list[DuplicateGroup] = []


class PlanRequest(Struct, forbid_unknown_fields=True):
    """`keep` overrides the plan for each group that has a listed id. `keep_groups` are kept entirely."""

    keep: list[RowId] = []
    keep_groups: list[int] = []


class ErrorResponse(Struct):
    error: str
