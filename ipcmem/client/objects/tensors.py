"""Tensors in a multiprocessing pickle. One whose storage lives in a pool goes by reference, with torch's meaning."""

import contextlib
import functools
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from ipcmem.client.memory.base_buffer import make_buffer, reference_of, tensor_of
from ipcmem.client.memory.buffer import Buffer
from ipcmem.client.references.reference import locate, share_at
from ipcmem.interop import libraries
from ipcmem.interop.importing import after_import
from ipcmem.interop.torch import is_strided, require_elements

# Given a tensor or a bare storage, it returns the buffer that has, or will have, the storage's bytes; or None.
Finder: TypeAlias = Callable[[Any], Buffer | None]

_sending = threading.local()

# By address and size. As with torch, a storage that arrives twice is one storage, or torch could not see overlaps.
_storages: "dict[tuple[int, int], weakref.ref[Any]]" = {}


def find_in_pool(obj: Any) -> Buffer | None:
    storage = obj.untyped_storage() if hasattr(obj, "untyped_storage") else obj
    size = storage.nbytes()
    found = locate(storage.data_ptr()) if size else None
    if found is None:
        return None
    reference, offset, readonly = found
    mark_shared(storage)
    return make_buffer(reference, size, "uint8", offset, None, readonly)


def _yes() -> bool:
    return True


def mark_shared(storage: Any) -> None:
    storage.is_shared = _yes
    key = storage.data_ptr(), storage.nbytes()
    _storages[key] = weakref.ref(storage, functools.partial(_storages.pop, key))  # no Python code runs as it ends


def ask_to_share(storage: Any) -> bool:
    """From now on ipcmem's own calls send it by reference too. Returns False if it is in no pool."""
    if find_in_pool(storage) is None:
        return False
    storage.shared_through = share_at(storage.data_ptr())
    return True


def reduce(obj: Any, find: Finder) -> Any:
    """NotImplemented leaves the object to torch, which comes back here with the storages of unusual tensors."""
    torch = sys.modules.get("torch")
    if torch is None or libraries.is_too_old("torch"):
        return NotImplemented
    if type(obj) is torch.UntypedStorage:
        buffer = find(obj) if obj.device.type in ("cpu", "cuda") else None
        return NotImplemented if buffer is None else (_load_storage, (buffer, reference_of(buffer).is_value))
    if type(obj) not in (torch.Tensor, torch.nn.Parameter) or not obj.is_leaf or not is_strided(obj):
        return NotImplemented
    if find(obj) is None:
        return NotImplemented
    require_elements(obj, "send")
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


def _load_storage(buffer: Buffer, is_value: bool = False) -> Any:
    reference_of(buffer).is_value = is_value
    return with_shared_storage(tensor_of(buffer), is_value).untyped_storage()


def with_shared_storage(tensor: Any, is_value: bool) -> Any:
    """For a new tensor that is all of its storage."""
    storage = tensor.untyped_storage()
    alive = _storages.get((storage.data_ptr(), storage.nbytes()))
    known = None if alive is None else alive()
    if known is None or known.data_ptr() != storage.data_ptr():
        mark_shared(storage)
        return tensor
    if not is_value:
        ask_to_share(known)
    return tensor_over(known, layout_of(tensor))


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


def _keep_storages_in_pools() -> None:
    storages = sys.modules["torch"].UntypedStorage
    move, share = storages.share_memory_, storages._share_cuda_

    @functools.wraps(move)
    def share_memory_(storage: Any, *arguments: Any, **options: Any) -> Any:
        """torch's own would move it away from those who have it."""
        is_in_pool = storage.device.type in ("cpu", "cuda") and ask_to_share(storage)
        return storage if is_in_pool else move(storage, *arguments, **options)

    def _share_cuda_(storage: Any, *arguments: Any, **options: Any) -> Any:
        """torch's own would fail with "invalid argument"."""
        if storage.nbytes() and locate(storage.data_ptr()):
            raise RuntimeError(
                "this tensor lives in an ipcmem pool, for which torch cannot make a CUDA IPC handle. Pickle it with "
                "multiprocessing's ForkingPickler, which sends it by reference, or call reduce_tensor on a clone()"
            )
        return share(storage, *arguments, **options)

    storages.share_memory_, storages._share_cuda_ = share_memory_, _share_cuda_


after_import("torch", _keep_storages_in_pools)
