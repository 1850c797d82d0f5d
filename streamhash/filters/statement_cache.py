"""Reuses the syntax tree of a filter for later filters that differ only in their literals.

Parsing is a third of the cost of a filtered query, and an application sends few distinct shapes of filter.
"""

import re
from functools import lru_cache
from typing import NamedTuple

from sqlglot import exp

from streamhash.filters.parser import FilterSyntaxError, parse_filter

_MAX_CACHED_LENGTH = 2000
_MAX_CACHED_SHAPES = 128
_SIMPLE_LITERAL = re.compile(r"'([^'\\]*)'|(?<![\w.])(\d+(?:\.\d+)?)(?![\w.])", re.ASCII)
_STRING_PLACEHOLDER = "'0'"
_NUMBER_PLACEHOLDER = "0"


class Statement(NamedTuple):
    """A shared, read-only tree, and the text that replaces each of its literals, by the literal's offset."""

    tree: exp.Expr
    literal_texts: dict[int, str]


def find_cached_statement(text: str) -> Statement | None:
    """Return the statement of `text`, or None if it must be parsed. Offsets in the tree are not of `text`."""
    if len(text) > _MAX_CACHED_LENGTH:
        return None
    literal_texts = []

    def replace_literal(match: re.Match[str]) -> str:
        is_string = match[1] is not None
        literal_texts.append(match[1] if is_string else match[2])
        return _STRING_PLACEHOLDER if is_string else _NUMBER_PLACEHOLDER

    if (shape := _parse_shape(_SIMPLE_LITERAL.sub(replace_literal, text))) is None:
        return None
    tree, offsets = shape
    return Statement(tree, dict(zip(offsets, literal_texts, strict=True)))


@lru_cache(_MAX_CACHED_SHAPES)
def _parse_shape(shape: str) -> tuple[exp.Expr, list[int]] | None:
    """Return the tree and its placeholders' offsets, provided that sqlglot reads each as one whole literal.

    It does not if, for example, a placeholder lies inside a quoted name or is half of 'it''s'.
    """
    try:
        tree = parse_filter(shape)
    except FilterSyntaxError:  # parsing the original text reports it with the right position
        return None
    literal_spans = {(node.meta.get("start"), node.meta.get("end")) for node in tree.find_all(exp.Literal)}
    placeholder_spans = [(match.start(), match.end() - 1) for match in _SIMPLE_LITERAL.finditer(shape)]
    if literal_spans != set(placeholder_spans):
        return None
    return tree, [start for start, _ in placeholder_spans]
