"""The unusual arrays: how to pickle them around plain ones, and the layouts that native code cannot tell."""

import copy
import pickle
from types import FunctionType
from typing import Any

import numpy as np

from ipcmem.client.memory import copying
from ipcmem.interop import numpy, torch
from ipcmem.interop.libraries import is_instance
from ipcmem.interop.strided import Strided


def reduce_special(obj: Any, is_snapshot: bool) -> Any:
    if hasattr(type(obj), "__reduce_in_parcel__"):
        return obj.__reduce_in_parcel__(is_snapshot)
    if type(obj) is FunctionType:
        return copy.copy, (torch.rebuild_tensor,)
    if type(obj) is memoryview:  # as which an out-of-band buffer arrives, and must be able to travel on
        return (
            (_as_memoryview, (pickle.PickleBuffer(obj),))
            if obj.format == "B" and obj.ndim == 1 and obj.contiguous
            else NotImplemented
        )
    if is_instance(obj, "numpy.ma", "MaskedArray"):
        return numpy.reduce_masked(obj)
    if isinstance(obj, np.ndarray):
        return numpy.reduce_subclass(obj)
    return torch.reduce_special(obj) if is_instance(obj, "torch", "Tensor") else torch.reduce_storage(obj)


def _as_memoryview(buffer: Any) -> memoryview:
    return memoryview(buffer)


def layout_of(array: Any) -> Strided | None:
    """None for a tensor that is more than its elements, which `reduce_special` then gets."""
    return torch.describe(array) if torch.is_plain_tensor(array) and not copying.is_lazy_on_streams(array) else None
