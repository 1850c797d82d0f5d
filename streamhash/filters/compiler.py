"""Compile SQL predicate text against a schema: resolve names, check types and push negation down."""

from contextlib import suppress
from decimal import Decimal, InvalidOperation

import pyarrow as pa
import pyarrow.compute as pc
from sqlglot import exp

from streamhash.errors import InputError
from streamhash.filters import conditions
from streamhash.filters.conditions import Comparison, LiteralValue
from streamhash.filters.parser import SUPPORTED_SYNTAX, FilterSyntaxError, get_node_offset, parse_filter
from streamhash.filters.predicate import (
    Condition,
    Conjunction,
    Disjunction,
    Predicate,
    combine_predicates,
    describe_columns,
    negate_condition,
)
from streamhash.filters.statement_cache import find_cached_statement

_MAX_EXPONENT = 400  # beyond float64; exact arithmetic on 1e999999999 would not finish
_COMPARISONS: dict[type[exp.Expr], Comparison] = {
    exp.EQ: "equal",
    exp.NEQ: "not_equal",
    exp.LT: "less",
    exp.LTE: "less_equal",
    exp.GT: "greater",
    exp.GTE: "greater_equal",
}
_MIRRORED_COMPARISONS: dict[Comparison, Comparison] = {
    "less": "greater",
    "less_equal": "greater_equal",
    "greater": "less",
    "greater_equal": "less_equal",
}
_TRUE = Conjunction(())
_NEVER_TRUE = Disjunction(())


def compile_sql(text: str, schema: pa.Schema) -> Predicate:
    """Return the predicate for `text`, or raise an InputError with the position and the valid names."""
    if (statement := find_cached_statement(text)) is not None:
        with suppress(FilterSyntaxError):  # raised again below, with its position in `text`
            return _SqlCompiler(schema, statement.literal_texts).compile_node(
                statement.tree, is_negated=False
            )
    try:
        return _SqlCompiler(schema, {}).compile_node(parse_filter(text), is_negated=False)
    except FilterSyntaxError as error:
        raise InputError(f"{error.format_message(text)} {describe_columns(schema)}") from None


class _SqlCompiler:
    def __init__(self, schema: pa.Schema, literal_texts: dict[int, str]) -> None:
        """`literal_texts`, unless empty, replaces the text of each literal, by its offset."""
        self._schema = schema
        self._literal_texts = literal_texts

    def compile_node(self, node: exp.Expr, is_negated: bool) -> Predicate:
        """Return the predicate that is TRUE where `node` is TRUE or, if `is_negated`, where it is FALSE."""
        while isinstance(node, exp.Paren | exp.Not):
            is_negated ^= isinstance(node, exp.Not)
            node = node.this
        if isinstance(node, exp.And | exp.Or):
            operands = [self.compile_node(operand, is_negated) for operand in node.flatten(unnest=False)]
            return combine_predicates(operands, require_all=isinstance(node, exp.And) != is_negated)
        try:
            return self._compile_test(node, is_negated)
        except FilterSyntaxError:
            raise
        except (InputError, UnicodeError, pa.ArrowException) as error:
            raise FilterSyntaxError(str(error), get_node_offset(node)) from None

    def _compile_test(self, node: exp.Expr, is_negated: bool) -> Predicate:
        if comparison := _COMPARISONS.get(type(node)):
            return self._compile_comparison(node.this, comparison, node.expression, is_negated)
        is_negated ^= bool(node.args.get("negate"))
        match node:
            case exp.Column() | exp.Boolean() | exp.Null():
                return self._compile_comparison(node, "equal", exp.true(), is_negated)
            case exp.Between():
                lower = self._compile_comparison(node.this, "greater_equal", node.args["low"], is_negated)
                upper = self._compile_comparison(node.this, "less_equal", node.args["high"], is_negated)
                return combine_predicates([lower, upper], require_all=not is_negated)
            case exp.In():
                return self._compile_membership(node, is_negated)
            case exp.Is():
                return self._compile_identity(node.this, node.expression, is_negated)
            case exp.NullSafeEQ() | exp.NullSafeNEQ():
                is_negated ^= isinstance(node, exp.NullSafeNEQ)
                return self._compile_identity(node.this, node.expression, is_negated)
            case exp.Like() | exp.ILike():
                return self._compile_pattern(node, "", is_negated)
            case exp.Escape() if isinstance(node.this, exp.Like | exp.ILike):
                is_negated ^= bool(node.this.args.get("negate"))
                return self._compile_pattern(node.this, self._read_literal(node.expression), is_negated)
            case exp.Anonymous():
                return self._compile_function(node, is_negated)
            case exp.Alias():
                raise FilterSyntaxError("expected AND or OR.", get_node_offset(node.args["alias"]))
        raise InputError(f"this is not a supported condition. {SUPPORTED_SYNTAX}")

    def _compile_comparison(
        self, left: exp.Expr, comparison: Comparison, right: exp.Expr, is_negated: bool
    ) -> Predicate:
        left, right = left.unnest(), right.unnest()
        if isinstance(right, exp.Any) and comparison == "equal":
            return self._compile_contains(right.this, left, is_negated, propagate_nulls=True)
        if not isinstance(left, exp.Column):
            if not isinstance(right, exp.Column):
                return _compare_literals(
                    self._read_literal(left), comparison, self._read_literal(right), is_negated
                )
            left, right = right, left
            comparison = _MIRRORED_COMPARISONS.get(comparison, comparison)
        field = self._resolve_column(left)
        if isinstance(right, exp.Column):
            condition = conditions.build_column_comparison(field, comparison, self._resolve_column(right))
            # pyarrow refuses some pairs of types, such as timestamps with and without a time zone.
            condition.compute_flags(
                *(pa.nulls(0, self._schema.field(name).type) for name in condition.column_names)
            )
        else:
            if isinstance(right, exp.Cast) and conditions.get_type_family(field.type) == "string":
                raise InputError(
                    f"column {field.name!r} holds strings. Write the date without DATE or TIMESTAMP."
                )
            condition = conditions.build_literal_comparison(field, comparison, self._read_literal(right))
        return _apply_negation(condition, is_negated)

    def _compile_membership(self, node: exp.In, is_negated: bool) -> Predicate:
        if list_column := node.args.get("field"):
            return self._compile_contains(list_column, node.this, is_negated, propagate_nulls=False)
        field = self._resolve_column(node.this)
        literals = [self._read_literal(element) for element in node.expressions]
        if not literals:
            return _TRUE if is_negated else _NEVER_TRUE
        return _apply_negation(conditions.build_membership_test(field, literals), is_negated)

    def _compile_identity(self, operand: exp.Expr, value: exp.Expr, is_negated: bool) -> Predicate:
        """`operand IS value`, which is never NULL."""
        is_null = conditions.build_null_test(self._resolve_column(operand))
        if self._read_literal(value) is None:
            return _apply_negation(is_null, is_negated)
        comparison = self._compile_comparison(operand, "equal", value, is_negated)
        return Disjunction((comparison, is_null)) if is_negated else comparison

    def _compile_pattern(self, node: exp.Expr, escape: LiteralValue, is_negated: bool) -> Predicate:
        if not isinstance(escape, str) or len(escape) > 1:
            raise InputError(f"ESCAPE needs one character, got {escape!r}.")
        field = self._resolve_column(node.this)
        pattern = self._read_literal(node.expression)
        condition = conditions.build_pattern_test(
            field, pattern, escape, ignore_case=isinstance(node, exp.ILike)
        )
        # RE2 refuses a pattern whose automaton is too large.
        condition.compute_flags(pa.nulls(1, field.type))
        return _apply_negation(condition, is_negated)

    def _compile_function(self, node: exp.Anonymous, is_negated: bool) -> Predicate:
        if len(node.expressions) != 2:
            raise InputError(f"{node.name} takes 2 arguments, got {len(node.expressions)}.")
        column, argument = node.expressions
        if node.name == "list_contains":
            return self._compile_contains(column, argument, is_negated, propagate_nulls=False)
        if not isinstance(argument, exp.Array) or not argument.expressions:
            raise InputError(f"the second argument of {node.name} must be a list such as ['a', 'b'].")
        if node.name == "list_has_all":
            tests = [
                self._compile_contains(column, element, is_negated, propagate_nulls=False)
                for element in argument.expressions
            ]
            return combine_predicates(tests, require_all=not is_negated)
        literals = [self._read_literal(element) for element in argument.expressions]
        condition = conditions.build_list_test(self._resolve_column(column), literals, propagate_nulls=False)
        return _apply_negation(condition, is_negated)

    def _compile_contains(
        self, column: exp.Expr, value: exp.Expr, is_negated: bool, *, propagate_nulls: bool
    ) -> Predicate:
        literal = self._read_literal(value)
        field = self._resolve_column(column)
        condition = conditions.build_list_test(field, [literal], propagate_nulls=propagate_nulls)
        return _NEVER_TRUE if literal is None else _apply_negation(condition, is_negated)

    def _resolve_column(self, node: exp.Expr) -> pa.Field:
        """An exact name wins. Otherwise letter case is ignored, if that leaves one column."""
        node = node.unnest()
        if not isinstance(node, exp.Column):
            raise FilterSyntaxError(f"expected a column name. {SUPPORTED_SYNTAX}", get_node_offset(node))
        name = ".".join(part.name for part in node.parts) if node.args.get("table") else node.name
        if (field_index := self._schema.get_field_index(name)) >= 0:
            return self._schema.field(field_index)
        candidates = [field for field in self._schema if field.name.casefold() == name.casefold()]
        if len(candidates) != 1:
            raise FilterSyntaxError(
                f"unknown column {name!r}. Strings take single quotes, and names with spaces double quotes.",
                get_node_offset(node),
            )
        return candidates[0]

    def _read_literal(self, node: exp.Expr) -> LiteralValue:
        node = node.unnest()
        match node:
            case exp.Literal():
                text = self._literal_texts[node.meta["start"]] if self._literal_texts else node.name
                return text if node.is_string else _parse_number(text, node)
            case exp.Boolean():
                return bool(node.this)
            case exp.Null():
                return None
            case exp.Neg() if isinstance(number := self._read_literal(node.this), Decimal):
                return number.copy_negate()
            case exp.Cast() if node.this.is_string:  # DATE '...' or TIMESTAMP '...'
                return self._read_literal(node.this)
        raise FilterSyntaxError(
            f"expected a number, a string in single quotes, true, false or null. {SUPPORTED_SYNTAX}",
            get_node_offset(node),
        )


def _parse_number(text: str, node: exp.Literal) -> Decimal:
    try:
        number = Decimal(text)
    except InvalidOperation:
        raise FilterSyntaxError(f"{text!r} is not a number.", get_node_offset(node)) from None
    if len(text) > _MAX_EXPONENT or abs(number.adjusted()) > _MAX_EXPONENT:
        raise FilterSyntaxError(f"a number may have at most {_MAX_EXPONENT} digits.", get_node_offset(node))
    return number


def _compare_literals(
    left: LiteralValue, comparison: Comparison, right: LiteralValue, is_negated: bool
) -> Predicate:
    """A constant, such as the `1 = 1` of generated SQL."""
    if left is None or right is None:
        return _NEVER_TRUE
    if type(left) is not type(right):
        raise InputError("the two values have different types. A column name takes no single quotes.")
    is_true = pc.call_function(comparison, [pa.scalar(left), pa.scalar(right)]).as_py()
    return _TRUE if is_true != is_negated else _NEVER_TRUE


def _apply_negation(condition: Condition, is_negated: bool) -> Condition:
    return negate_condition(condition) if is_negated else condition
