"""The column and array names that have a conventional meaning, in order of preference."""

import re
from collections.abc import Iterable, Sequence
from typing import Literal

type Role = Literal["features", "codes", "ids", "labels", "columns"]  # the argument that an input is read for

DECLARED_ID_NAMES = ("id", "ids")
GUESSED_ID_NAME = "__guessed_id__"  # under which `ingest` stores ids that were guessed
ID_NAMES = (
    *DECLARED_ID_NAMES,
    GUESSED_ID_NAME,
    *("image_id", "item_id", "photo_id", "image_path", "path", "paths", "file_path", "filepath"),
    *("filename", "filenames", "file_name", "file", "key", "url", "name"),
    *("sku", "product_id", "article_id", "doc_id", "document_id", "uuid"),
)
LABEL_NAMES = ("label", "labels", "class", "classes", "category", "categories", "tag", "tags", "target")
VECTOR_NAMES = ("embedding", "embeddings", "emb", "vector", "vectors", "vec", "features")
CODE_NAMES = ("code", "codes", "hash", "hashes", "phash", "dhash", "ahash", "whash", "pdq")
UNNAMED_COLUMN = re.compile(r"Unnamed: [\d.]+|__\w+__")  # internal, like the nameless index of pandas


def normalize_name(name: str) -> str:
    return "_".join(re.sub(r"[-.]", " ", name.casefold()).split())


def find_name(names: Iterable[str], expected: Sequence[str]) -> str | None:
    """Return the first of `expected` that occurs in `names`, ignoring letter case and word separators."""
    spellings = {normalize_name(name): name for name in reversed(list(names))}
    return next((spellings[name] for name in expected if name in spellings), None)


def is_label_name(name: str) -> bool:
    """Whether `name` is one of LABEL_NAMES, optionally numbered, like `tag_2`."""
    return normalize_name(name).rstrip("0123456789_") in LABEL_NAMES


def is_id_name(name: str) -> bool:
    """Whether `name` denotes an identifier of any kind, like `product_id` or `userId`."""
    return normalize_name(name) in ID_NAMES or bool(re.search(r"(?i:[\W_]ids?)$|[a-z]I[dD]s?$", name))


def suggest_header(column_name: str, surplus_count: int) -> str:
    """Return advice for a file with a few more entries than expected, probably an unrecognized header."""
    return f" If it has a header or title, name the column {column_name!r}." if 0 < surplus_count < 10 else ""


def choose_vector_name(candidates: Sequence[str]) -> str | None:
    """Return the candidate that is in VECTOR_NAMES, unless another one has a similar name."""
    similar = [name for name in candidates if re.search("emb|vec|feat", name.casefold())]
    return find_name(similar, VECTOR_NAMES) if len(similar) == 1 else None
