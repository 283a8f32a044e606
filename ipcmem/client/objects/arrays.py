"""What a parcel asks of Python: which objects are arrays, and the layouts that its native half cannot tell."""

import copy
import pickle
import sys
from types import FunctionType
from typing import Any

import numpy as np

from ipcmem.client import native
from ipcmem.client.memory import copying
from ipcmem.client.memory.buffer import Buffer
from ipcmem.client.native import Kind
from ipcmem.client.objects.shared import Shared
from ipcmem.interop import cupy, numpy, torch
from ipcmem.interop.libraries import is_instance
from ipcmem.interop.strided import Strided

_PICKLING = ("__reduce_ex__", "__reduce__", "__setstate__")
_MOST_WORK = 10_000


def _pickles_like(cls: type, base: type) -> bool:
    return issubclass(cls, base) and all(getattr(cls, name) is getattr(base, name) for name in _PICKLING)


def _classify_torch(cls: Any, library: Any) -> Kind:
    if cls in (library.Tensor, library.nn.Parameter):
        return Kind.TORCH
    if _pickles_like(cls, library.Tensor) and cls.__torch_dispatch__ is library.Tensor.__torch_dispatch__:
        return Kind.SPECIAL
    return Kind.SPECIAL if cls in (library.UntypedStorage, library.TypedStorage) else Kind.PLAIN


def classify(cls: Any) -> Kind:
    """A subclass with pickling of its own is left to that, and any plain arrays in its state are still found."""
    own = {Buffer: Kind.BUFFER, native.Reference: Kind.REFERENCE, np.ndarray: Kind.NUMPY}
    if cls in own:
        return own[cls]
    if cls in (Shared, memoryview):
        return Kind.SPECIAL
    if _pickles_like(cls, np.ndarray) or cls is getattr(sys.modules.get("numpy.ma"), "MaskedArray", None):
        return Kind.SPECIAL
    if cls is getattr(sys.modules.get("cupy"), "ndarray", None):
        return Kind.CUPY
    library = sys.modules.get("torch")
    return _classify_torch(cls, library) if hasattr(library, "nn") else Kind.PLAIN


def reduce_special(obj: Any, is_snapshot: bool) -> Any:
    if type(obj) is Shared:
        return obj._reduce_in_parcel(is_snapshot)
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


def layout_of(array: Any, kind: int) -> Strided | None:
    """None for a tensor that is more than its elements, which `reduce_special` then gets."""
    if kind == Kind.CUPY:
        return cupy.describe(array)
    return torch.describe(array) if torch.is_plain_tensor(array) and not copying.is_lazy_on_streams(array) else None


def _share_elements(left: native.Part, right: native.Part) -> bool:
    a, b = (Strided(p.owner, p.address, p.shape, p.byte_strides(), np.dtype(f"V{p.itemsize}")) for p in (left, right))
    try:  # works on addresses alone, so those of a GPU will do
        return bool(np.shares_memory(a.elements(), b.elements(), max_work=_MOST_WORK))  # type: ignore[arg-type,unused-ignore]
    except np.exceptions.TooHardError:
        return True


def untangle(parts: list[native.Part]) -> list[list[native.Part]]:
    """Two columns of a table overlap in range, but have no element in common."""
    groups: list[list[native.Part]] = []
    for part in parts:
        linked = [group for group in groups if any(_share_elements(part, other) for other in group)]
        groups = [g for g in groups if g not in linked] + [[part, *(other for g in linked for other in g)]]
    return groups
