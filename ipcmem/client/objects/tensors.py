"""Tensors in a multiprocessing pickle. One whose storage lives in a pool goes by reference, with torch's meaning."""

import contextlib
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from ipcmem.client import native
from ipcmem.client.memory.buffer import Buffer
from ipcmem.interop import libraries
from ipcmem.interop.torch import is_strided

# Given a tensor or a bare storage, it returns the buffer that has, or will have, the storage's bytes; or None.
Finder: TypeAlias = Callable[[Any], Buffer | None]

_sending = threading.local()

# By address and size. As with torch, a storage that arrives twice is one storage, or torch could not see overlaps.
_storages: "weakref.WeakValueDictionary[tuple[int, int], Any]" = weakref.WeakValueDictionary()


def storage_of(obj: Any) -> Any:
    return obj.untyped_storage() if hasattr(obj, "untyped_storage") else obj


def find_in_pool(obj: Any) -> Buffer | None:
    storage = storage_of(obj)
    size = storage.nbytes()
    found = native.locate(storage.data_ptr()) if size else None
    if found is None:
        return None
    reference, offset, readonly = found
    mark_shared(storage)
    return native.make_buffer(reference, size, "uint8", offset, None, readonly)


def _yes() -> bool:
    return True


def mark_shared(storage: Any) -> None:
    """Otherwise `share_memory_()` would move it into torch's own shared memory, away from those who have it."""
    storage.is_shared, storage.share_memory_ = _yes, weakref.ref(storage)  # which returns the storage, as it should
    _storages[storage.data_ptr(), storage.nbytes()] = storage


def reduce(obj: Any, find: Finder) -> Any:
    """NotImplemented leaves the object to torch, which comes back here with the storages of unusual tensors."""
    torch = sys.modules.get("torch")
    if torch is None:
        return NotImplemented
    if type(obj) is torch.UntypedStorage:
        buffer = find(obj) if obj.device.type in ("cpu", "cuda") else None
        return NotImplemented if buffer is None else (_load_storage, (buffer,))
    if type(obj) not in (torch.Tensor, torch.nn.Parameter) or not obj.is_leaf or not is_strided(obj):
        return NotImplemented
    if find(obj) is None:
        return NotImplemented
    if obj.requires_grad:
        torch.utils.hooks.warn_if_has_hooks(obj)
    return _load_tensor, (obj.untyped_storage(), layout_of(obj), type(obj) is not torch.Tensor, obj.requires_grad)


def layout_of(tensor: Any) -> tuple[Any, ...]:
    place = tensor.storage_offset(), tuple(tensor.shape), tensor.stride()
    return str(tensor.dtype).removeprefix("torch."), place, tensor.is_conj(), tensor.is_neg()


def tensor_over(storage: Any, layout: tuple[Any, ...]) -> Any:
    torch, (dtype, place, conjugated, negated) = libraries.load("torch"), layout
    tensor = torch.empty(0, dtype=getattr(torch, dtype), device=storage.device).set_(storage, *place)
    if conjugated or negated:
        torch._C._set_conj(tensor, conjugated)
        torch._C._set_neg(tensor, negated)
    return tensor


def _load_storage(buffer: Buffer) -> Any:
    address = buffer.ptr  # which waits for the sender's GPU work
    storage = _storages.get((address, buffer.nbytes))
    if storage is None or storage.data_ptr() != address:
        storage = buffer.torch().untyped_storage()
        mark_shared(storage)
    return storage


def _load_tensor(storage: Any, layout: tuple[Any, ...], is_parameter: bool, requires_grad: bool) -> Any:
    tensor = tensor_over(storage, layout)
    if is_parameter:
        return libraries.load("torch").nn.Parameter(tensor, requires_grad)
    return tensor.requires_grad_() if requires_grad else tensor


@contextlib.contextmanager
def finding_with(find: Finder) -> Iterator[None]:
    """For the pickles that this thread makes meanwhile, though not in a child that it forks."""
    before = getattr(_sending, "find", None)
    _sending.find = os.getpid(), find
    try:
        yield
    finally:
        _sending.find = before


def reduce_for_multiprocessing(obj: Any) -> Any:
    pid, find = getattr(_sending, "find", None) or (0, None)
    return reduce(obj, find if find and pid == os.getpid() else find_in_pool)
