"""Counting over bit planes, for all the rows of a tile at once. A tile is one vector register wide.

A counter is a binary number per row, held as one vector per digit. A *step* adds two to it for each
listed plane that has a 1, and then finds the rows whose counter is within a limit. Counters wrap
around, so the limit is tested as the top digit of counter + constant.
"""

from collections.abc import Sequence

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from streamhash.kernels.hamming.circuits import VECTOR, WORDS, emit_addition, emit_majority
from streamhash.kernels.intrinsics import I8, I32, I64

TILE_WORDS = WORDS
TILE_ROWS, TILE_BYTES = 64 * TILE_WORDS, 8 * TILE_WORDS
MAX_DIGITS = 14
# The int32 fields of a step. Its list is COUNT byte offsets of planes, from lists[START] on. If it has
# RESTART, the offsets of the counter's first digits come before those; otherwise it continues the
# previous step's count. CONSTANT is followed by one mask per digit.
START, COUNT, RESTART, QUERY, SIGN, OFFSET, CONSTANT = range(7)
STEP_FIELDS = CONSTANT + MAX_DIGITS
# The rows of the state, after the counter's digits.
ALLOWED, PASSED = MAX_DIGITS, MAX_DIGITS + 1
STATE_ROWS = MAX_DIGITS + 2
LIST_MULTIPLE = 4
_CIRCUIT_SIZES = (
    32,
    16,
    8,
    LIST_MULTIPLE,
)  # planes per circuit: the first in a loop, the others for what remains


def _emit_pointer(builder: ir.IRBuilder, address: ir.Value, value_type: ir.Type, index: int = 0) -> ir.Value:
    return builder.gep(builder.inttoptr(address, value_type.as_pointer()), [I64(index)])


class _StepEmitter:
    """Emits one step at a time, with the counter in variables that LLVM keeps in registers."""

    def __init__(self, builder: ir.IRBuilder, digits: int, tile: ir.Value, state: ir.Value) -> None:
        self.builder, self.state = builder, state
        self.tile = builder.inttoptr(tile, I8.as_pointer())
        self.counter = [cgutils.alloca_once_value(builder, self._load_state(row)) for row in range(digits)]
        self.cursor = cgutils.alloca_once(builder, I32.as_pointer())

    def _load_state(self, row: int) -> ir.Value:
        return self.builder.load(_emit_pointer(self.builder, self.state, VECTOR, row), align=8)

    def _load_plane(self, slot: int) -> ir.Value:
        builder = self.builder
        offset = builder.zext(builder.load(builder.gep(builder.load(self.cursor), [I64(slot)])), I64)
        return builder.load(builder.bitcast(builder.gep(self.tile, [offset]), VECTOR.as_pointer()), align=8)

    def _advance_cursor(self, slots: int) -> None:
        self.builder.store(self.builder.gep(self.builder.load(self.cursor), [I64(slots)]), self.cursor)

    def _add_planes(self, planes: int) -> None:
        builder = self.builder
        digits = emit_addition(
            builder, [builder.load(digit) for digit in self.counter[1:]], map(self._load_plane, range(planes))
        )
        for value, digit in zip(digits, self.counter[1:], strict=True):
            builder.store(value, digit)
        self._advance_cursor(planes)

    def emit_step(self, offsets: ir.Value, count: ir.Value, restart: ir.Value, step: ir.Value) -> ir.Value:
        """Count, and return the allowed rows that are within the limit of `step`."""
        builder = self.builder
        builder.store(offsets, self.cursor)
        with builder.if_then(builder.icmp_signed("!=", restart, I32(0))):
            for slot, digit in enumerate(self.counter):
                builder.store(self._load_plane(slot), digit)
            self._advance_cursor(len(self.counter))
        with cgutils.for_range(builder, builder.udiv(count, I32(_CIRCUIT_SIZES[0]))):
            self._add_planes(_CIRCUIT_SIZES[0])
        for planes in _CIRCUIT_SIZES[1:]:
            with builder.if_then(builder.icmp_signed("!=", builder.and_(count, I32(planes)), I32(0))):
                self._add_planes(planes)
        carry = total = VECTOR(None)
        for digit_index, variable in enumerate(self.counter):
            mask = builder.insert_element(
                VECTOR(None), builder.load(_emit_pointer(builder, step, I32, CONSTANT + digit_index)), I32(0)
            )
            mask, digit = builder.shuffle_vector(mask, mask, VECTOR(None)), builder.load(variable)
            total, carry = (
                builder.xor(builder.xor(digit, mask), carry),
                emit_majority(builder, carry, digit, mask),
            )
        return builder.and_(total, self._load_state(ALLOWED))

    def save_state(self, passed: ir.Value) -> None:
        builder = self.builder
        builder.store(passed, _emit_pointer(builder, self.state, VECTOR, PASSED), align=8)
        for row, digit in enumerate(self.counter):
            builder.store(builder.load(digit), _emit_pointer(builder, self.state, VECTOR, row), align=8)


def _emit_is_empty(builder: ir.IRBuilder, rows: ir.Value) -> ir.Value:
    every_row = ir.IntType(TILE_ROWS)
    return builder.icmp_unsigned("==", builder.bitcast(rows, every_row), every_row(0))


@intrinsic(prefer_literal=True)
def run_steps(
    _: object,
    digits: types.Integer,
    tile: types.Integer,
    lists: types.Integer,
    state: types.Integer,
    step: types.Integer,
    end: types.Integer,
) -> tuple[object, ...]:
    """Run the steps from address `step` on, until some row passes or the address `end` is reached.

    Returns the address at which it stopped, and leaves the counter and the rows that passed in the state.
    `digits` must be a constant.
    """

    def generate_code(
        _context: object, builder: ir.IRBuilder, _signature: object, arguments: Sequence[ir.Value]
    ) -> ir.Value:
        _, tile, lists, state, first, end = arguments
        emitter = _StepEmitter(builder, digits.literal_value, tile, state)
        current = cgutils.alloca_once_value(builder, first)
        test, body, found, done = (builder.append_basic_block() for _ in range(4))
        builder.branch(test)
        builder.position_at_end(test)
        builder.cbranch(builder.icmp_signed("<", builder.load(current), end), body, done)
        builder.position_at_end(body)
        step_address = builder.load(current)
        start, count, restart = (
            builder.load(_emit_pointer(builder, step_address, I32, field))
            for field in (START, COUNT, RESTART)
        )
        passed = emitter.emit_step(
            builder.gep(_emit_pointer(builder, lists, I32), [start]), count, restart, step_address
        )
        with builder.if_then(_emit_is_empty(builder, passed), likely=True):
            builder.store(builder.add(builder.load(current), I64(4 * STEP_FIELDS)), current)
            builder.branch(test)
        builder.branch(found)
        builder.position_at_end(found)
        emitter.save_state(passed)
        builder.branch(done)
        builder.position_at_end(done)
        return builder.load(current)

    return types.int64(digits, *[types.int64] * 5), generate_code


@intrinsic(prefer_literal=True)
def run_part(
    _: object,
    digits: types.Integer,
    tile: types.Integer,
    offsets: types.Integer,
    count: types.Integer,
    restart: types.Integer,
    state: types.Integer,
    step: types.Integer,
) -> tuple[object, ...]:
    """Run a part of a step's list, from the address `offsets`. True if some row passes so far."""

    def generate_code(
        _context: object, builder: ir.IRBuilder, _signature: object, arguments: Sequence[ir.Value]
    ) -> ir.Value:
        _, tile, offsets, count, restart, state, step = arguments
        emitter = _StepEmitter(builder, digits.literal_value, tile, state)
        passed = emitter.emit_step(
            _emit_pointer(builder, offsets, I32), builder.trunc(count, I32), builder.trunc(restart, I32), step
        )
        emitter.save_state(passed)
        return builder.not_(_emit_is_empty(builder, passed))

    return types.boolean(digits, *[types.int64] * 6), generate_code


@intrinsic
def fetch_add(_: object, address: types.Integer, count: types.Integer) -> tuple[object, ...]:
    """Add `count` to the int64 at an address that threads share, and return its previous value."""
    return types.int64(types.int64, types.int64), lambda _c, builder, _s, arguments: builder.atomic_rmw(
        "add", _emit_pointer(builder, arguments[0], I64), arguments[1], "monotonic"
    )
