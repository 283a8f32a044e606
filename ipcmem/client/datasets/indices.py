"""What can stand between a dataset's brackets."""

import operator
from typing import Any

import numpy as np


def _position(index: Any, length: int) -> int:
    try:
        position = operator.index(index)
    except TypeError:
        raise TypeError(
            f"an index must be an integer, a slice, or a list or array of integers, not {type(index).__name__}"
        ) from None
    if not -length <= position < length:
        raise IndexError(f"index {position} is out of range for {length} elements")
    return position % length


def positions(index: Any, length: int) -> int | range | list[int]:
    """Each is from 0 to `length`, without that."""
    if isinstance(index, slice):
        return range(length)[index]
    if not isinstance(index, list | range) and not getattr(index, "ndim", 0):
        return _position(index, length)
    array = np.asarray(index)
    if array.ndim != 1 or array.dtype == bool:
        raise TypeError(f"several indices must be integers in one dimension, not {array.dtype} in {array.ndim}")
    return [_position(each, length) for each in array.tolist()]
