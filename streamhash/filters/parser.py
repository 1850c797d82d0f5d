"""Parse SQL predicate text with sqlglot, within the limits on length and nesting."""

from itertools import zip_longest
from typing import ClassVar

from sqlglot import Dialect, ParseError, TokenError, exp
from sqlglot.tokens import Token, TokenType
from sqlglot.tokens import Tokenizer as BaseTokenizer

from streamhash.errors import InputError

MAX_FILTER_LENGTH = 100_000
MAX_FILTER_DEPTH = 24
SUPPORTED_SYNTAX = (
    "A filter supports =, !=, <, <=, >, >=, AND, OR, NOT, IN, BETWEEN, LIKE, ILIKE, IS NULL and "
    "list_contains(column, value)."
)
_EXCERPT_LENGTH = 40
# The spellings of DuckDB, DataFusion and Spark, and the name that each has in the syntax tree.
_FUNCTION_NAMES = {
    **dict.fromkeys(["list_contains", "list_has", "array_contains", "array_has"], "list_contains"),
    **dict.fromkeys(["list_has_any", "array_has_any"], "list_has_any"),
    **dict.fromkeys(["list_has_all", "array_has_all"], "list_has_all"),
}

_OPENING_TOKENS = {TokenType.L_PAREN, TokenType.L_BRACKET}
_CLOSING_TOKENS = {TokenType.R_PAREN, TokenType.R_BRACKET}
_PREFIX_TOKENS = {TokenType.NOT, TokenType.DASH, TokenType.PLUS}
_GRAMMAR_TOKENS = {
    *_OPENING_TOKENS,
    *_CLOSING_TOKENS,
    *(TokenType.EQ, TokenType.NEQ, TokenType.LT, TokenType.LTE, TokenType.GT, TokenType.GTE),
    *(TokenType.AND, TokenType.OR, TokenType.NOT, TokenType.IN, TokenType.BETWEEN, TokenType.IS),
    *(TokenType.LIKE, TokenType.ILIKE, TokenType.NULL, TokenType.TRUE, TokenType.FALSE),
    *(TokenType.NUMBER, TokenType.STRING, TokenType.IDENTIFIER),
    *(TokenType.COMMA, TokenType.DOT, TokenType.DASH, TokenType.PLUS),
}
# A keyword counts as one only before these tokens. Anywhere else it is a column name, such as `date`.
_CONTEXTUAL_KEYWORDS = {
    TokenType.DATE: TokenType.STRING,
    TokenType.TIMESTAMP: TokenType.STRING,
    TokenType.TIMESTAMPTZ: TokenType.STRING,
    TokenType.ESCAPE: TokenType.STRING,
    TokenType.ANY: TokenType.L_PAREN,
    TokenType.DISTINCT: TokenType.FROM,
}


class FilterDialect(Dialect):
    """Standard SQL, with backticks as a second way to quote a column name."""

    class Tokenizer(BaseTokenizer):
        IDENTIFIERS: ClassVar[list[str | tuple[str, str]]] = ['"', "`"]


_DIALECT = FilterDialect()


class FilterSyntaxError(InputError):
    """A fault at the zero-based `offset` of the filter text."""

    def __init__(self, reason: str, offset: int) -> None:
        super().__init__(reason)
        self.offset = offset

    def format_message(self, text: str) -> str:
        excerpt = text[self.offset : self.offset + _EXCERPT_LENGTH]
        return f"where, position {self.offset + 1} ({excerpt!r}): {self}"


def parse_filter(text: str) -> exp.Expr:
    """Return the syntax tree of `text`. Raises FilterSyntaxError."""
    if len(text) > MAX_FILTER_LENGTH:
        raise FilterSyntaxError(
            f"the filter has {len(text):,} characters, and the limit is {MAX_FILTER_LENGTH:,}. For a long "
            "list of values, pass ids= or pyarrow.compute.field(name).isin(values).",
            MAX_FILTER_LENGTH,
        )
    tokens = _tokenize_filter(text)
    _check_nesting_depth(tokens)
    _restrict_tokens(tokens)
    try:
        (tree,) = _DIALECT.parser().parse(tokens, text)
    except ParseError as error:
        offset = _find_error_offset(error, tokens)
        raise FilterSyntaxError(f"invalid syntax. {SUPPORTED_SYNTAX}", offset) from None
    except RecursionError:
        raise FilterSyntaxError(f"the nesting limit is {MAX_FILTER_DEPTH} levels.", 0) from None
    if tree is None:
        raise FilterSyntaxError(f"invalid syntax. {SUPPORTED_SYNTAX}", 0)
    return tree


def get_node_offset(node: exp.Expr) -> int:
    """Return the offset of the first name or literal in `node`, or else in its parent. Keywords have none."""
    for root in (node, node.parent or node):
        if offsets := [child.meta["start"] for child in root.walk() if "start" in child.meta]:
            return int(min(offsets))
    return 0


def _tokenize_filter(text: str) -> list[Token]:
    tokenizer = _DIALECT.tokenizer()
    try:
        tokens = tokenizer.tokenize(text)
    except TokenError:
        offset = tokenizer.tokens[-1].end + 1 if tokenizer.tokens else 0
        offset = len(text) - len(text[offset:].lstrip())
        raise FilterSyntaxError(
            "unterminated quote or comment. Inside a string, write a single quote twice.", offset
        ) from None
    if not tokens:
        raise FilterSyntaxError("the filter is empty. Omit where to match every row.", 0)
    return tokens


def _check_nesting_depth(tokens: list[Token]) -> None:
    """The parser recurses into brackets and into consecutive prefix operators."""
    bracket_depth = prefix_count = 0
    for token in tokens:
        token_type = token.token_type
        prefix_count = prefix_count + 1 if token_type in _PREFIX_TOKENS else 0
        bracket_depth += (token_type in _OPENING_TOKENS) - (token_type in _CLOSING_TOKENS)
        if bracket_depth > MAX_FILTER_DEPTH or prefix_count > MAX_FILTER_DEPTH:
            raise FilterSyntaxError(f"the nesting limit is {MAX_FILTER_DEPTH} levels.", token.start)


def _restrict_tokens(tokens: list[Token]) -> None:
    """Turn every word outside the filter grammar into an identifier, and refuse other operators.

    So a column may be named `order` or `end` without quotes, and no statement reaches the parser.
    """
    previous_type = None
    for token, next_token in zip_longest(tokens, tokens[1:]):
        token_type = token.token_type
        next_type = next_token and next_token.token_type
        is_keyword = (
            token_type in _GRAMMAR_TOKENS
            or (next_type is not None and _CONTEXTUAL_KEYWORDS.get(token_type) is next_type)
            or (token_type is TokenType.FROM and previous_type is TokenType.DISTINCT)
        )
        if not is_keyword:
            if not token.text.isidentifier():
                raise FilterSyntaxError(f"{token.text!r} is not supported. {SUPPORTED_SYNTAX}", token.start)
            token.token_type = TokenType.IDENTIFIER
        elif token_type is TokenType.L_BRACKET and previous_type not in (TokenType.COMMA, TokenType.IN):
            raise FilterSyntaxError(f"'[' is not supported here. {SUPPORTED_SYNTAX}", token.start)
        if token.token_type is TokenType.IDENTIFIER and next_type is TokenType.L_PAREN:
            if token.text.lower() not in _FUNCTION_NAMES:
                raise FilterSyntaxError(f"{token.text}() is not supported. {SUPPORTED_SYNTAX}", token.start)
            token.text = _FUNCTION_NAMES[token.text.lower()]
        previous_type = token.token_type


def _find_error_offset(error: ParseError, tokens: list[Token]) -> int:
    """sqlglot reports the line and the last column of the offending token."""
    locations = {(details["line"], details["col"]) for details in error.errors}
    return next((token.start for token in tokens if (token.line, token.col) in locations), 0)
