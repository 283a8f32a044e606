"""A batch's way from a worker: multiprocessing's own pickle, as with torch, but with the arrays' bytes in a pool."""

import io
import pickle
import threading
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch
from torch.multiprocessing.reductions import reduce_tensor
from torch.overrides import TorchFunctionMode
from torch.utils.data._utils import pin_memory as pinning

from ipcmem.client import Buffer
from ipcmem.client.objects.parcel import INLINE_BYTES
from ipcmem.client.objects.shared import Handover, Shared
from ipcmem.client.references.reference import Reference, locate
from ipcmem.interop.libraries import is_instance
from ipcmem.interop.torch import is_plain_tensor, is_strided, reduce_storage, stretch_of
from ipcmem.settings.sizes import MiB
from ipcmem.torch._stacking import ROOM_SECONDS, Blocks

# A view's gaps travel with it, so that it keeps its strides. But a column must not bring a whole dataset along.
_GAP_BYTES, _GAPS_PER_ELEMENT = MiB, 3


class Parted:
    """Pickles the batch at once. Its own pickle loads as the batch, which `pins` takes through torch's pinning."""

    def __init__(self, batch: Any, blocks: Blocks, pins: bool) -> None:
        file = io.BytesIO()
        pickler = _Pickler(file, blocks)
        pickler.dump(batch)
        # A loop that is left early never loads its last batches, so their tickets end with the worker.
        self._handover = Handover((file.getvalue(), pickler.parts), blocks.pool, ROOM_SECONDS, blocks.taken)
        self._is_pinned, self._pins = blocks.pool.kind == "pinned", pins

    def __reduce__(self) -> Any:
        return _join, (self._handover, self._is_pinned, self._pins)


class _Pickler(ForkingPickler):
    """Sets the arrays aside as `parts`, and leaves all else to the reducers that torch's loader would use."""

    def __init__(self, file: io.BytesIO, blocks: Blocks) -> None:
        super().__init__(file)
        self._blocks = blocks
        self.parts: list[Any] = []

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is _Aside:
            self.parts.append(obj.part)
            return _part, (len(self.parts) - 1,)
        if isinstance(obj, Buffer | Reference | Shared | memoryview) or is_instance(obj, "cupy", "ndarray"):
            return _itself, (_Aside(obj),)
        if type(obj) is torch.UntypedStorage:  # of a tensor that is more than its elements
            return reduce_storage(obj)
        if self.dispatch_table.get(type(obj), reduce_tensor) is not reduce_tensor:
            return NotImplemented
        if type(obj) is np.ndarray:
            return _reduce_array(obj, self._blocks)
        if type(obj) in (torch.Tensor, torch.nn.Parameter):
            return _reduce_tensor(obj)
        return _reduce_subclass(obj) if isinstance(obj, torch.Tensor) else NotImplemented


class _Aside:
    def __init__(self, part: Any) -> None:
        self.part = part


def _reduce_array(array: Any, blocks: Blocks) -> Any:
    """As from numpy's own pickle, it arrives without gaps, and apart from every other array."""
    found = locate(array.ctypes.data)
    if found is not None and not found[0].is_value:  # the program has asked to share it
        return _itself, (_Aside(array),)
    if array.nbytes <= INLINE_BYTES or array.dtype.hasobject or not array.dtype.isnative:
        return NotImplemented
    memory = blocks.tensor((array.nbytes,), torch.uint8).numpy()
    if pickle.DEFAULT_PROTOCOL >= 5:  # with which a dense array keeps the order of its axes, and stays read-only
        rebuild, (data, *layout), *_ = array.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
        if type(data) is pickle.PickleBuffer:
            memory[...] = data.raw()
            return _from_memory, (rebuild, _Aside(memory), array.flags.writeable, layout)
    copy: Any = np.ndarray(array.shape, array.dtype, memory, order="F" if np.isfortran(array) else "C")
    copy[...] = array
    return _itself, (_Aside(copy),)


def _from_memory(rebuild: Any, memory: Any, is_writable: bool, layout: list[Any]) -> Any:
    return rebuild(memory.data if is_writable else memory.data.toreadonly(), *layout)


def _reduce_tensor(tensor: Any) -> Any:
    """torch would send all of its storage, and this sends the stretch from its first element to its last."""
    if tensor.is_quantized:  # torch's reducer loses the scale
        return tensor.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
    if not is_plain_tensor(tensor):
        return NotImplemented
    shape, strides, size = tuple(tensor.shape), tensor.stride(), tensor.numel()
    marks = type(tensor), tensor.requires_grad, tensor.is_conj(), tensor.is_neg()
    has_usual_strides = tensor.is_contiguous() and min(shape, default=2) > 1  # an extent of 1 can have any stride
    if has_usual_strides and marks == (torch.Tensor, False, False, False) and not tensor.__dict__:
        return _itself, (_Aside(tensor),)
    bare = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    bare.set_(tensor.untyped_storage(), tensor.storage_offset(), shape, strides)
    stretch = size and stretch_of(tensor)
    if stretch - size <= max(_GAP_BYTES // tensor.element_size(), _GAPS_PER_ELEMENT * size):
        return _from_stretch, (_Aside(bare.as_strided((stretch,), (1,))), shape, strides, marks)
    order = sorted(range(len(shape)), key=lambda dimension: -strides[dimension])
    return _from_elements, (_Aside(bare.permute(order)), order, marks)


def _from_stretch(part: Any, shape: tuple[int, ...], strides: tuple[int, ...], marks: tuple[Any, ...]) -> Any:
    cls, requires_grad, is_conj, is_neg = marks
    part.set_(part.untyped_storage(), part.storage_offset(), shape, strides)
    torch._C._set_conj(part, is_conj)
    torch._C._set_neg(part, is_neg)
    return part.requires_grad_(requires_grad) if cls is torch.Tensor else cls(part, requires_grad)


def _from_elements(part: Any, order: list[int], marks: tuple[Any, ...]) -> Any:
    view = part.permute([order.index(dimension) for dimension in range(len(order))])
    return _from_stretch(part, view.shape, view.stride(), marks)


def _reduce_subclass(tensor: Any) -> Any:
    """Its own pickle, with a plain tensor where that would have the whole storage."""
    reduced = tensor.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
    if reduced[0] is not torch._tensor._rebuild_from_type_v2:
        return reduced
    rebuild, cls, _, state = reduced[1]
    if rebuild is not torch._utils._rebuild_tensor_v2 or not is_strided(tensor):
        return reduced
    with torch._C.DisableTorchFunctionSubclass():
        plain = tensor.detach().requires_grad_(tensor.requires_grad)
    return reduced[0], (_itself, cls, (plain,), state), *reduced[2:]


def _itself(obj: Any) -> Any:
    return obj


def _part(index: int) -> Any:
    raise pickle.UnpicklingError("a batch's pickle cannot be loaded without its parts")


class _Unpickler(pickle.Unpickler):
    parts: list[Any]

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self.parts.__getitem__ if found is _part else found


def _join(handed: tuple[bytes, list[Any]], is_pinned: bool, pins: bool) -> Any:
    unpickler = _Unpickler(io.BytesIO(handed[0]))
    unpickler.parts = handed[1]
    batch = unpickler.load()
    if pins:
        try:
            return _InPinnedPool(batch).pin_memory()
        except Exception:  # the loop gets it in this batch's place, and can go on with the next
            return torch._utils.ExceptionWrapper(where="while pinning a batch")
    # Only the thread can tell whether torch will pin it, since Accelerate builds loaders of its own around our collate.
    will_be_pinned = getattr(threading.current_thread(), "_target", None) is pinning._pin_memory_loop
    return _InPinnedPool(batch) if is_pinned and will_be_pinned else batch


class _InPinnedPool:
    """What torch's pinning gets in place of the batch."""

    def __init__(self, batch: Any) -> None:
        self._batch = batch

    def pin_memory(self) -> Any:
        with _PinningApart():
            return pinning.pin_memory(self._batch)


class _PinningApart(TorchFunctionMode):  # type: ignore[misc]
    """torch pins a tensor by copying it, which ends its aliasing, but returns one that is pinned already as it is.

    So only the first over each storage stays where it is, and only if it has no gradient and no attributes.
    """

    def __init__(self) -> None:
        super().__init__()
        self._storages: dict[int, Any] = {}  # by address, which stays theirs while they are here

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        if function is torch.Tensor.pin_memory and is_strided(tensor := arguments[0]) and tensor.is_pinned():
            storage = tensor.untyped_storage()
            is_first = storage.data_ptr() not in self._storages
            self._storages.setdefault(storage.data_ptr(), storage)
            stays = is_first and not tensor.requires_grad and not tensor.__dict__
            if type(tensor) is torch.Tensor:
                return tensor if stays else _pinned_copy(tensor)
            arguments = tensor if stays else tensor.clone(), *arguments[1:]
        return function(*arguments, **options or {})


def _pinned_copy(tensor: Any) -> Any:
    return tensor.new_empty_strided(tensor.shape, tensor.stride(), pin_memory=True).copy_(tensor)
