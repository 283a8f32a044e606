"""The Python side of a parcel: which objects are arrays, and how each library's are taken apart and rebuilt."""

import sys
from typing import Any

import numpy as np
import numpy.typing as npt

from ipcmem.client.buffer import Buffer
from ipcmem.interop import foreign, views
from ipcmem.interop.foreign import Strided
from ipcmem.ledger import core
from ipcmem.ledger.core import Part

_PICKLING = ("__reduce_ex__", "__reduce__", "__setstate__")


def _pickles_like(cls: type, base: type) -> bool:
    return issubclass(cls, base) and all(getattr(cls, name) is getattr(base, name) for name in _PICKLING)


def classify(cls: Any) -> Part:
    """A subclass with pickling of its own is left to that, and any plain arrays in its state are still found."""
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if cls is Buffer:
        return Part.BUFFER
    if issubclass(cls, core.Producer | core.Publisher):
        return Part.CHANNEL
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
        return foreign.from_cupy(array)
    if array.requires_grad or array.__dict__ or not foreign.is_plain_tensor(array):
        return None
    return foreign.from_torch(array)


def reduce_special(array: Any) -> Any:
    if isinstance(array, np.ndarray):
        # A memmap's copy maps no file, as numpy's own operations on one also decide.
        return _as_subclass, (array.view(np.ndarray), type(array))
    if not foreign.is_plain_tensor(array):
        rebuild, arguments, *rest = array.__reduce_ex__(5)
        return (_restore_sparse, (rebuild, arguments), *rest) if "sparse" in str(array.layout) else NotImplemented
    torch = sys.modules["torch"]
    with torch._C.DisableTorchFunctionSubclass():
        return (
            _restore_tensor,
            (array.detach(), type(array), array.requires_grad),
            array.__dict__ or None,
            None,
            None,
            _set_attributes,
        )


def _as_subclass(array: npt.NDArray[Any], cls: type) -> Any:
    return array.view(cls)


def _restore_tensor(tensor: Any, cls: type, requires_grad: bool) -> Any:
    return sys.modules["torch"].Tensor._make_subclass(cls, tensor, requires_grad)


def _restore_sparse(rebuild: Any, arguments: tuple[Any, ...]) -> Any:
    """torch lists each sparse tensor that it rebuilds, for a check that only torch.load runs. That would keep it."""
    tensor = rebuild(*arguments)
    listed = getattr(sys.modules["torch._utils"], "_sparse_tensors_to_validate", [])
    listed[:] = [other for other in listed if other is not tensor]
    return tensor


def _set_attributes(tensor: Any, attributes: dict[str, Any]) -> None:
    tensor.__dict__.update(attributes)


def inline_tensor(array: npt.NDArray[Any]) -> Any:
    return views.numpy_to_torch(array)


def build(kind: int, buffer: Buffer, storage: tuple[int, int] | None, storages: dict[object, Any]) -> Any:
    """Tensors that name the same range of a block as their storage get one, as torch.save expects of them."""
    if kind == Part.CUPY:
        return buffer.cupy()
    tensor = buffer.torch()
    if storage is None:
        return tensor
    key = buffer._hold, storage
    if key not in storages:
        whole = core.make_view(buffer._hold, storage[1], "uint8", storage[0], None, buffer.readonly)
        storages[key] = whole.torch().untyped_storage()
    offset, misaligned = divmod(buffer._offset - storage[0], buffer.dtype.itemsize)
    return tensor if misaligned else tensor.set_(storages[key], offset, tensor.shape, tensor.stride())
