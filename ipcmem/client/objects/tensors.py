"""Tensors in a multiprocessing pickle. One whose storage lives in a pool goes by reference, with torch's meaning."""

import contextlib
import functools
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from ipcmem.client import native
from ipcmem.client.memory.buffer import Buffer
from ipcmem.interop import libraries
from ipcmem.interop.importing import after_import
from ipcmem.interop.torch import is_strided

# Given a tensor or a bare storage, it returns the buffer that has, or will have, the storage's bytes; or None.
Finder: TypeAlias = Callable[[Any], Buffer | None]

_sending = threading.local()

# By address and size. As with torch, a storage that arrives twice is one storage, or torch could not see overlaps.
_storages: "dict[tuple[int, int], weakref.ref[Any]]" = {}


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
    key = storage.data_ptr(), storage.nbytes()
    _storages[key] = weakref.ref(storage, functools.partial(_storages.pop, key))  # no Python code runs as it ends


def _known_storage(address: int, size: int) -> Any:
    alive = _storages.get((address, size))
    storage = None if alive is None else alive()
    return storage if storage is not None and storage.data_ptr() == address else None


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
    return _load_tensor, (obj.untyped_storage(), layout_of(obj), type(obj) is torch.nn.Parameter, obj.requires_grad)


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
    storage = _known_storage(buffer._address, buffer.nbytes)  # which waits for the sender's GPU work
    if storage is None:
        storage = buffer.torch().untyped_storage()
        mark_shared(storage)
    return storage


def with_shared_storage(tensor: Any) -> Any:
    """For a new tensor that is all of its storage."""
    storage = tensor.untyped_storage()
    if (known := _known_storage(storage.data_ptr(), storage.nbytes())) is not None:
        return tensor_over(known, layout_of(tensor))
    mark_shared(storage)
    return tensor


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


def _explain_torchs_handles() -> None:
    """torch's own would fail with "invalid argument"."""
    storages = sys.modules["torch"].UntypedStorage
    share = storages._share_cuda_

    def _share_cuda_(storage: Any, *arguments: Any, **options: Any) -> Any:
        if storage.nbytes() and native.locate(storage.data_ptr()):
            raise RuntimeError(
                "this tensor lives in an ipcmem pool, for which torch cannot make a CUDA IPC handle. Pickle it with "
                "multiprocessing's ForkingPickler, which sends it by reference, or call reduce_tensor on a clone()"
            )
        return share(storage, *arguments, **options)

    storages._share_cuda_ = _share_cuda_


after_import("torch", _explain_torchs_handles)
