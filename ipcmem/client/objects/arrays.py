"""The Python side of a parcel: which objects are arrays, and how each library's are taken apart and rebuilt."""

import sys
from typing import Any

import numpy as np
import numpy.typing as npt

from ipcmem.client import native
from ipcmem.client.memory.buffer import Buffer
from ipcmem.client.native import Part
from ipcmem.client.objects.sharing import Shared
from ipcmem.interop import cupy, numpy, torch
from ipcmem.interop.strided import Strided

_PICKLING = ("__reduce_ex__", "__reduce__", "__setstate__")


def _pickles_like(cls: type, base: type) -> bool:
    return issubclass(cls, base) and all(getattr(cls, name) is getattr(base, name) for name in _PICKLING)


def classify(cls: Any) -> Part:
    """A subclass with pickling of its own is left to that, and any plain arrays in its state are still found."""
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if cls is Buffer:
        return Part.BUFFER
    if cls is native.Reference:
        return Part.REFERENCE
    if cls is Shared:
        return Part.SPECIAL
    if _pickles_like(cls, np.ndarray):
        return Part.NUMPY if cls is np.ndarray else Part.SPECIAL
    if hasattr(torch, "Tensor") and torch is not None and _pickles_like(cls, torch.Tensor):
        if cls is torch.Tensor:
            return Part.TORCH
        return Part.SPECIAL if cls.__torch_dispatch__ is torch.Tensor.__torch_dispatch__ else Part.PLAIN
    return Part.CUPY if cls is getattr(cupy, "ndarray", None) else Part.PLAIN


def layout_of(array: Any, kind: int) -> Strided | None:
    """None for a tensor that is more than its elements, which `reduce_special` then gets."""
    if kind == Part.CUPY:
        return cupy.describe(array)
    if array.requires_grad or array.__dict__ or not torch.is_plain_tensor(array):
        return None
    return torch.describe(array)


def reduce_special(array: Any) -> Any:
    if type(array) is Shared:
        return array._reduce_in_parcel()
    return numpy.reduce_subclass(array) if isinstance(array, np.ndarray) else torch.reduce_special(array)


def inline_tensor(array: npt.NDArray[Any]) -> Any:
    return torch.from_numpy(array)


def build(kind: int, buffer: Buffer, storage: tuple[int, int] | None, storages: dict[object, Any]) -> Any:
    """Tensors that name the same range of a block as their storage get one, as torch.save expects of them."""
    if kind == Part.CUPY:
        return buffer.cupy()
    tensor = buffer.torch()
    if storage is None:
        return tensor
    key = buffer._reference, storage
    if key not in storages:
        whole = native.make_buffer(buffer._reference, storage[1], "uint8", storage[0], None, buffer.readonly)
        storages[key] = whole.torch().untyped_storage()
    offset, misaligned = divmod(buffer._offset - storage[0], buffer.dtype.itemsize)
    return tensor if misaligned else tensor.set_(storages[key], offset, tensor.shape, tensor.stride())
