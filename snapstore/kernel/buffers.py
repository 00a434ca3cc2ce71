"""Memory that Python and C share."""

from array import array
from typing import TYPE_CHECKING, Any, TypeAlias

from snapstore._native import ffi, lib

__all__ = [
    "Bytes",
    "Words",
    "allocate",
    "checked",
    "ffi",
    "filled",
    "lib",
    "owned",
    "u8",
    "u32",
    "u64",
    "uncleared",
]

Bytes: TypeAlias = bytes | bytearray | memoryview
# Page numbers or locations, 64 bits each. Python 3.11 cannot subscript `array` at run time.
if TYPE_CHECKING:
    Words: TypeAlias = array[int]
else:
    Words = array

_U8, _U32, _U64 = (ffi.typeof(f"uint{bits}_t[]") for bits in (8, 32, 64))
_allocator = ffi.new_allocator(should_clear_after_alloc=False)


def u8(buffer: Bytes) -> Any:
    return ffi.from_buffer(_U8, buffer)


def u32(buffer: "array[int]") -> Any:
    return ffi.from_buffer(_U32, buffer)


def u64(buffer: Words) -> Any:
    return ffi.from_buffer(_U64, buffer)


def filled(count: int, value: int = 0) -> Words:
    return array("Q", (value,)) * count


def uncleared(size: int) -> Any:
    return _allocator(_U8, size)


def allocate(size: int) -> memoryview:
    """Return bytes that are not cleared, for a caller that overwrites all that it reads."""
    return memoryview(ffi.buffer(uncleared(size)))


def owned(handle: Any, free: Any) -> Any:
    """Have a new C object freed with its last reference."""
    if not handle:
        raise MemoryError
    return ffi.gc(handle, free)


def checked(result: int) -> int:
    if result == lib.PS_NO_MEMORY:
        raise MemoryError
    if result == lib.PS_MALFORMED:
        raise ValueError("malformed")
    return result
