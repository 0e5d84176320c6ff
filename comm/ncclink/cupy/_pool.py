"""Which stream CuPy's pool will hand an array's memory to again. All of this is private to CuPy.

The pool has an arena for each stream, and a freed chunk returns to the arena that it came from.
Where we cannot tell which that is, as on CuPy 13, a call holds its arrays until its work is done.
"""

import ctypes
import types
from typing import Any

import cupy


def find_chunk(memory: Any) -> tuple[int, Any]:
    """The offset of a `PooledMemory`'s chunk, which has no attribute, and a chunk's `arena`.

    The compiled class keeps references to its pool, its identity, its chunk and its `__dict__`, in
    that order. The third is only read if the other three are found around it, and is only used if
    it then turns out to be a chunk.
    """
    chunk_type, word = getattr(cupy.cuda.memory, "_Chunk", None), ctypes.sizeof(ctypes.c_size_t)
    arena = getattr(chunk_type, "arena", None)
    if not isinstance(arena, types.GetSetDescriptorType):
        return 0, False
    words = list((ctypes.c_size_t * (type(memory).__basicsize__ // word)).from_address(id(memory)))
    pool: Any = getattr(memory, "pool", None)
    identity, attributes = getattr(memory, "identity", None), getattr(memory, "__dict__", None)
    if [*words[-4:-2], words[-1]] != [id(pool), id(identity), id(attributes)]:
        return 0, False
    offset = (len(words) - 2) * word
    is_chunk = type(ctypes.py_object.from_address(id(memory) + offset).value) is chunk_type
    return (offset, arena) if is_chunk and hasattr(pool(), "_arena") else (0, False)


def arena_for(memory: Any, stream: int) -> object:
    pool = memory.pool()
    return object() if pool is None else pool._arena(stream)
