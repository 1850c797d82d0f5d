"""The stated limits, and the validation of integer arguments."""

from numbers import Integral

from streamhash.errors import InputError

MAX_ROWS = 2**32 - 1  # a hit's row address shares one 64-bit word with its distance
MAX_DIMENSION = 65_536
MAX_VECTOR_NORM = 1e15  # sums of squares over a block of such rows still fit in float32
MAX_BITS = 4096
MAX_CLASSES = 4096  # MESH holds matrices of classes by classes
MAX_K = MAX_ROWS
MAX_ID_BYTES = 4096
MAX_PIXELS = 80_000_000  # of a photo as decoded, which for a JPEG is at reduced size


def validate_integer(name: str, value: object, low: int, high: int) -> int:
    """Return `value` as an int, or raise InputError unless it is an integer in [low, high]."""
    if type(value) is int and low <= value <= high:
        return value
    if isinstance(value, Integral) and not isinstance(value, bool) and low <= int(value) <= high:
        return int(value)
    raise InputError(f"{name} must be an integer from {low:,} to {high:,}, got {value!r}.")
