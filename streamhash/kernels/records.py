"""C structs that Python fills and kernels read and write through one address.

A call with one address costs a fraction of a call with a dozen arrays, and helpers pass it in a register.
"""

import mmap
from annotationlib import get_annotations
from collections.abc import Iterable
from functools import cached_property
from typing import Annotated, cast

import numpy as np
from llvmlite import ir
from numba import types
from numba.core.base import BaseContext
from numba.core.typing import Signature
from numba.extending import intrinsic, models, register_model

from streamhash.kernels.intrinsics import I64, Arguments, Lowering

FloatPointer = Annotated[np.ndarray, types.CPointer(types.float32)]
IntPointer = Annotated[np.ndarray, types.CPointer(types.int32)]
LongPointer = Annotated[np.ndarray, types.CPointer(types.int64)]

_SCALAR_TYPES = {int: types.int64, float: types.float32}
_CACHE_LINE_BYTES = 64


def _create_dtype(field_types: Iterable[tuple[str, types.Type]]) -> np.dtype:
    scalar_dtypes = {types.float32: np.float32}
    fields = [
        (name, value.dtype if isinstance(value, _RecordType) else scalar_dtypes.get(value, np.int64))
        for name, value in field_types
    ]
    return np.dtype(fields, align=True)


class _RecordType(types.Record):
    @cached_property
    def dtype(self) -> np.dtype:
        """Unlike that of the base class, this accepts pointer fields."""
        return _create_dtype(self.members)


register_model(_RecordType)(models.RecordModel)


def record[Class](declaration: type[Class]) -> type[Class]:
    """Turn a class of annotations into a Numba record type.

    A field is `int` (int64, also used for addresses), `float` (float32), a pointer type or another record.
    """
    field_types = {
        name: hint if isinstance(hint, _RecordType) else _SCALAR_TYPES.get(hint) or hint.__metadata__[0]
        for name, hint in get_annotations(declaration).items()
    }
    dtype = _create_dtype(field_types.items())
    offsets = {name: field[1] for name, field in (dtype.fields or {}).items()}
    fields = [(name, {"type": value, "offset": offsets[name]}) for name, value in field_types.items()]
    return cast(type[Class], _RecordType(fields, dtype.itemsize, aligned=True))


def create_records(record_type: type, count: int) -> np.ndarray:
    """Return a zeroed structured array with the layout of `record_type`. Pointer fields hold addresses."""
    return np.zeros(count, cast(_RecordType, record_type).dtype)


def get_record_size(record_type: type) -> int:
    return cast(_RecordType, record_type).size


def allocate_buffers(record_array: np.ndarray, byte_counts: dict[str, int]) -> np.ndarray:
    """Point each named field at its own zeroed, cache-aligned buffer. Keep the returned array alive.

    Pages that a kernel never writes use no memory.
    """
    sizes = [count + -count % _CACHE_LINE_BYTES for count in byte_counts.values()]
    memory = np.frombuffer(mmap.mmap(-1, sum(sizes), mmap.MAP_PRIVATE), np.uint8)
    address = memory.ctypes.data
    for name, size in zip(byte_counts, sizes, strict=True):
        record_array[name] = address
        address += size
    return memory


@intrinsic
def get_record(_: object, type_reference: types.TypeRef, address: types.Type, index: types.Type) -> Lowering:
    """Return a reference to record `index` of the array at `address`."""
    record_type = type_reference.instance_type

    def generate(context: BaseContext, builder: ir.IRBuilder, _: Signature, values: Arguments) -> ir.Value:
        record_address = builder.add(values[1], builder.mul(values[2], I64(record_type.size)))
        return builder.inttoptr(record_address, context.get_value_type(record_type))

    return record_type(type_reference, types.int64, types.int64), generate
