"""The typed face of the C code. No other part of the engine touches cffi.

These wrappers size every buffer; what C trusts beyond that, each docstring states.
"""

from snapstore.kernel.hashing import hash_pages, paths, vector_path
from snapstore.limits import PAGE

__all__ = ["PAGE", "hash_pages", "paths", "vector_path"]
