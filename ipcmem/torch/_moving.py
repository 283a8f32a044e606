"""Moves storages into a pool, so that every tensor over them follows."""

import functools
import gc
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from ipcmem.client import Buffer, Pool, connect, native
from ipcmem.client.memory.pool import built_in_pool, chosen_pool
from ipcmem.client.objects import tensors
from ipcmem.client.session.session import Session
from ipcmem.errors import CudaUnavailable, PoolExhausted

T = TypeVar("T")

# Swapping a storage's memory takes all its tensors along. Without it, each tensor must be known and be moved.
CAN_SWAP = hasattr(torch.UntypedStorage, "_swap_data_ptr_")


class _Graphs:
    """A captured CUDA graph keeps the addresses that it saw, and torch does not say which."""

    captured = torch.cuda.is_initialized() and any(
        issubclass(type(obj), torch.cuda.CUDAGraph) for obj in gc.get_objects()
    )
    _begin = torch.cuda.CUDAGraph.capture_begin

    @staticmethod
    @functools.wraps(_begin)
    def begin(*arguments: Any, **options: Any) -> Any:
        _Graphs.captured = True
        return _Graphs._begin(*arguments, **options)


torch.cuda.CUDAGraph.capture_begin = _Graphs.begin


def _python_references(tensor: Any) -> int:
    return sys.getrefcount(tensor.untyped_storage())


_UNHELD = _python_references(torch.empty(0, device="cpu"))


def _are_alone(users: list[Any]) -> bool:
    """Whether no other tensor uses their storage, and the program does not hold the storage itself."""
    if _python_references(users[0]) > _UNHELD:
        return False
    return bool(torch._C._storage_Use_Count(users[0].untyped_storage()._cdata) == len(users) + 1)


def _with_bases(known: list[Any]) -> list[Any]:
    """A view keeps the tensor that it was taken from."""
    bases = [base for tensor in known if (base := tensor._base) is not None]
    if not bases:
        return known
    address = known[0].untyped_storage()._cdata
    return list({id(t): t for t in known + [b for b in bases if b.untyped_storage()._cdata == address]}.values())


def _obstacle(obj: Any, users: list[Any]) -> str | None:
    if not CAN_SWAP and not (users and _are_alone(users)):
        return f"other tensors use its storage, and torch {torch.__version__} cannot take them along"
    if not obj.is_cuda:
        return None
    if _Graphs.captured or native.capture_in_progress():
        return "this process has captured a CUDA graph, which would keep the old address"
    if not torch._C._has_Standard_Deleter(tensors.storage_of(obj)._cdata):
        return "torch does not own its memory, or has already shared it with another process"
    return None


@dataclass(slots=True)
class _Move:
    storage: Any
    users: list[Any]
    buffer: Buffer


class Mover:
    """Collects storages, and moves them in one batch. Until `finish`, nothing has changed."""

    def __init__(self, session: Session | None = None, pool: Pool | None = None) -> None:
        self._session, self._pool = session, pool
        self._found: dict[int, Buffer] = {}
        self._moves: list[_Move] = []

    def add(self, obj: Any, known: list[Any]) -> Buffer | str | None:
        """The buffer for a tensor's or a bare storage's bytes, or what is in the way; None if there is no need.

        `known` are the tensors that the caller has over that storage.
        """
        key = tensors.storage_of(obj)._cdata
        if (buffer := self._found.get(key)) is not None or (buffer := tensors.find_in_pool(obj)) is not None:
            return buffer
        size = tensors.storage_of(obj).nbytes()
        if not size or (not obj.is_cuda and obj.is_shared()):
            return None
        users = [] if CAN_SWAP or not known else _with_bases(known)
        if obstacle := _obstacle(obj, users):
            return obstacle
        self._session = self._session or connect()._session
        pool = self._pool or built_in_pool(self._session, obj.device.index if obj.is_cuda else -1)
        buffer = self._found[key] = pool.empty(size)
        self._moves.append(_Move(tensors.storage_of(obj), users, buffer))
        return buffer

    def find(self, obj: Any) -> Buffer | None:
        """None leaves it to travel torch's own way, which means the same."""
        try:
            found = self.add(obj, [obj] if isinstance(obj, torch.Tensor) else [])
        except (PoolExhausted, CudaUnavailable):
            return None
        return None if isinstance(found, str) else found

    def reduce(self, obj: Any) -> Any:
        return tensors.reduce(obj, self.find)

    def finish(self) -> None:
        moves, self._moves, self._found = self._moves, [], {}
        if not moves or self._session is None:
            return
        targets, copies = [move.buffer.torch().untyped_storage() for move in moves], []
        for move, target in zip(moves, targets, strict=True):
            old = move.storage
            if target.device != old.device:
                raise ValueError(f"a tensor on {old.device} cannot move in place into {move.buffer.pool.name!r}")
            owner = target if CAN_SWAP else old  # whichever has the old memory afterwards
            gpu = old.device.index if old.is_cuda else -1
            copies.append(native.Copy(owner, old.data_ptr(), old.nbytes(), gpu, move.buffer._reference))
        native.copy_into_pool(self._session, copies)
        for move, target in zip(moves, targets, strict=True):
            if CAN_SWAP:
                _swap(move.storage, target)
            else:
                _repoint(move.users, target)


def _swap(storage: Any, target: Any) -> None:
    lent = not storage.resizable()
    storage._swap_data_ptr_(target)
    tensors.mark_shared(storage)
    if lent:
        storage.before_the_move = target  # numpy may still be viewing it


def _repoint(users: list[Any], target: Any) -> None:
    """`set_` would count as a write, and fail a backward pass that is still to come."""
    tensors.mark_shared(target)
    for tensor in users:
        if tensor.is_inference() == torch.is_inference_mode_enabled():
            tensor.data = tensors.tensor_over(target, tensors.layout_of(tensor))
        else:
            with torch.inference_mode(tensor.is_inference()):
                tensor.data = tensors.tensor_over(target, tensors.layout_of(tensor))


def find_and_move(obj: Any) -> Buffer | None:
    """For a pickle with tickets, whose fences must follow the copy."""
    mover = Mover()
    buffer = mover.find(obj)
    mover.finish()
    return buffer


def _tensors_in(obj: Any, seen: set[int]) -> Iterator[Any]:
    if id(obj) in seen:
        return
    seen.add(id(obj))
    if isinstance(obj, torch.Tensor):
        yield obj
    elif isinstance(obj, torch.nn.Module):
        for tensor in [*obj.parameters(), *obj.buffers()]:
            yield from _tensors_in(tensor, seen)
    elif isinstance(obj, Mapping | list | tuple | set | frozenset):
        for item in obj.values() if isinstance(obj, Mapping) else obj:
            yield from _tensors_in(item, seen)


def share_memory_(obj: T, *, pool: Pool | str | None = None) -> T:
    """Moves a tensor, a module's parameters and buffers, or those in containers, into a pool in place.

    They go into `pool`, or the built-in pool of their device. If one of them cannot move, none does.
    """
    if not isinstance(obj, torch.Tensor | torch.nn.Module | Mapping | list | tuple | set | frozenset):
        raise TypeError(f"share_memory_ takes a tensor, a module or containers of them, not a {type(obj).__name__}")
    session = pool._session if isinstance(pool, Pool) else connect()._session
    mover = Mover(session, chosen_pool(session, pool))
    by_storage: dict[int, list[Any]] = {}
    for tensor in _tensors_in(obj, set()):
        if not tensors.is_strided(tensor):
            raise TypeError(f"cannot move a {tensor.layout} {tensor.dtype} tensor on {tensor.device} into a pool")
        by_storage.setdefault(tensor.untyped_storage()._cdata, []).append(tensor)
    for known in by_storage.values():
        if isinstance(obstacle := mover.add(known[0], known), str):
            raise RuntimeError(f"cannot move a tensor of shape {tuple(known[0].shape)} into a pool: {obstacle}")
    mover.finish()
    return obj
