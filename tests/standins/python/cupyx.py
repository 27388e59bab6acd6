"""The real one takes pinned memory from a pool, and so does not allocate once it is warm."""

from numpy import zeros as empty_pinned

__all__ = ["empty_pinned"]
