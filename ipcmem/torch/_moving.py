"""Moves storages into a pool, so that every tensor over them follows."""

import contextlib
import gc
import os
import sys
import threading
from collections.abc import Iterator, Mapping
from typing import Any, Self, TypeAlias, TypeVar

import torch

from ipcmem.client import Buffer, Pool
from ipcmem.client.client import session_of_client
from ipcmem.client.fences.order import OneStream
from ipcmem.client.gpu import torch_captures
from ipcmem.client.gpu.contexts import capture_in_progress, is_page_locked
from ipcmem.client.memory.base_buffer import make_buffer, offset_of, reference_of, tensor_of
from ipcmem.client.memory.base_pool import allocate_in, session_of
from ipcmem.client.memory.copier import copy_into_pool
from ipcmem.client.memory.copies import Copy
from ipcmem.client.memory.pool import built_in_pool, chosen_pool
from ipcmem.client.objects import tensors
from ipcmem.client.session.session import Session
from ipcmem.errors import CudaUnavailable, PoolExhausted
from ipcmem.interop.torch import current_stream, is_strided, require_storage, tensors_over
from ipcmem.interop.torch_exports import is_exported
from ipcmem.system import driver
from ipcmem.torch._arriving import Arrival
from ipcmem.torch._in_flight import may_be_written_elsewhere

T = TypeVar("T")
Layout: TypeAlias = tuple[Any, ...]  # a shape, a dtype and their size

CAN_SWAP = hasattr(torch.UntypedStorage, "_swap_data_ptr_")


class Overtaken(RuntimeError):
    """Nothing has moved."""


# A captured CUDA graph keeps the addresses that it saw, and torch does not say which.
torch_captures.count += torch.cuda.is_initialized() and any(
    issubclass(type(obj), torch.cuda.CUDAGraph) for obj in gc.get_objects()
)
torch_captures.watch_torch()


def _python_references(storage: Any) -> int:
    return sys.getrefcount(storage)


def _count_when_unheld() -> int:
    tensor = torch.empty(0, device="cpu")
    storage = tensor.untyped_storage()
    return _python_references(storage)


_UNHELD = _count_when_unheld()  # in a caller that has it in one variable


def _with_bases(known: list[Any]) -> list[Any]:
    """A view keeps the tensor that it was taken from."""
    if len(known) == 1 and known[0]._base is None:
        return known
    bases = [base for tensor in known if (base := tensor._base) is not None]
    if not bases:
        return known
    address = known[0].untyped_storage()._cdata
    return list({id(t): t for t in known + [b for b in bases if b.untyped_storage()._cdata == address]}.values())


def _gpu_obstacle(storage: Any) -> str | None:
    if torch_captures.count or capture_in_progress():
        return "this process has captured a CUDA graph, which would keep the old address"
    if not torch._C._has_Standard_Deleter(storage._cdata):
        return "torch does not own its memory, or has already shared it with another process"
    if is_exported(storage):
        return "another library has been given its address, through DLPack or the CUDA array interface"
    return None


class _Move:
    """Of one storage. Each tensor over it gets a new one, so they must all be known."""

    __slots__ = "gpu", "home", "old", "reference", "storage", "target", "twins", "users"
    needs_all_users = True

    def __init__(self, storage: Any, users: list[Any], gpu: int, buffer: Buffer, layout: Layout | None) -> None:
        self.storage, self.users, self.gpu, self.reference = storage, users, gpu, reference_of(buffer)
        # The tensors get a reference of their own, since one that has been viewed would be sent with other fences.
        self.home = self.reference.twin(())
        view = tensor_of(make_buffer(self.home, *layout or (buffer.nbytes, "uint8")))
        self.target = view.untyped_storage()
        if view.get_device() != gpu:
            raise ValueError(f"a tensor on {storage.device} cannot move in place into {buffer.pool.name!r}")
        self._prepare(view, layout)

    def _prepare(self, view: Any, layout: Layout | None) -> None:
        self.old = self.storage  # which has the old memory after the move
        if layout and len(self.users) == 1 and view.is_inference() == self.users[0].is_inference():
            self.twins = [view]
        else:
            self.twins = [_twin(user, self.target) for user in self.users]

    def take_effect(self) -> tuple[Any, bool]:
        """Returns the storage that has the pool's memory now, and whether another library may view the old."""
        while self.twins:  # `set_` would count as a write, and fail a backward pass that is still to come
            self.users[len(self.twins) - 1].data = self.twins[-1]
            self.twins.pop()
        return self.target, is_exported(self.storage)


class _Swap(_Move):
    """The storage itself gets the pool's memory, and so takes all its tensors along."""

    __slots__ = ()
    needs_all_users = False

    def _prepare(self, view: Any, layout: Layout | None) -> None:
        self.old = self.target

    def take_effect(self) -> tuple[Any, bool]:
        storage = self.storage
        has_numpy_view = not storage.resizable() and tensors_over(storage) > len(self.users)
        storage._swap_data_ptr_(self.target)
        return storage, has_numpy_view or is_exported(storage)


class Mover:
    """Collects storages in its `with` block, and moves them in one batch if that ends well.

    From its first storage until then, it keeps other threads from moving any. It orders on torch's current stream, as
    torch's sends do, unless the program has `asked` for the move: that is ordered as one of ipcmem's sends.
    """

    lock = threading.RLock()

    def __init__(self, session: Session | None = None, pool: Pool | None = None, asked: bool = False) -> None:
        self._session, self._pool, self._asked = session, pool, asked
        self._found: dict[int, Buffer] = {}
        self._moves: list[_Move] = []
        self._orders: dict[tuple[Session, int], OneStream] = {}
        self._held: threading.RLock | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        try:
            arrivals = self._finish() if kind is None and self._moves else ()
        finally:
            self._moves, self._found, self._orders = [], {}, {}
            if self._held is not None:
                self._held.release()
        for arrival in arrivals:
            arrival.guard_against_threads()  # which may wait

    def _order(self, session: Session, gpu: int) -> OneStream:
        """For -1, on the current GPU."""
        order = self._orders.get((session, gpu))
        if order is None:
            ordinal = driver.current_device() if gpu < 0 else gpu
            order = self._orders[session, gpu] = OneStream(session.fences, current_stream(ordinal), ordinal)
        return order

    def _fenced(self, buffer: Buffer, gpu: int) -> Buffer:
        reference = reference_of(buffer)
        if self._asked or reference.fencer() is None or reference.is_beyond_torch:
            return buffer
        fenced = self._order(reference.session, gpu).fenced(reference)
        return make_buffer(fenced, buffer.nbytes, "uint8", offset_of(buffer), None, buffer.readonly)

    def add(self, obj: Any, known: list[Any], layout: Layout | None = None) -> Buffer | str | None:
        """The buffer for a tensor's or a bare storage's bytes, or what is in the way; None if there is no need.

        `known` are the tensors that the caller has over that storage. `layout` is that of a lone one in C order.
        """
        if self._held is None:
            (lock := Mover.lock).acquire()
            self._held = lock
        storage, gpu = obj.untyped_storage() if known else obj, obj.get_device() if obj.is_cuda else -1
        if (buffer := self._found.get(key := storage._cdata)) is not None:
            return buffer
        if (buffer := tensors.find_in_pool(storage)) is not None:
            return self._found.setdefault(key, self._fenced(buffer, gpu))
        size = storage.nbytes()
        if not size or (gpu < 0 and storage.is_shared()):
            return None
        users = _with_bases(known)
        is_alone = bool(users) and _python_references(storage) <= _UNHELD and tensors_over(storage) == len(users)
        kind = _Swap if CAN_SWAP else _Move
        if kind.needs_all_users and not is_alone:
            return f"other tensors use its storage, and torch {torch.__version__} cannot take them along"
        if gpu >= 0:
            if obstacle := _gpu_obstacle(storage):
                return obstacle
            if not self._asked and may_be_written_elsewhere(users if is_alone else None, (gpu, current_stream(gpu))):
                return "another stream may be writing it"
        self._session = self._session or session_of_client()
        pool = self._pool or built_in_pool(self._session, gpu)
        buffer = make_buffer(allocate_in(pool, size, 0), size, "uint8")
        reference_of(buffer).is_value = not self._asked
        self._moves.append(kind(storage, users, gpu, buffer, layout[:2] if layout and layout[2] == size else None))
        self._found[key] = buffer
        return buffer

    def find(self, obj: Any, layout: Layout | None = None) -> Buffer | None:
        """None leaves it to travel torch's own way, which means the same."""
        try:
            found = self.add(obj, [obj] if layout or isinstance(obj, torch.Tensor) else [], layout)
        except (PoolExhausted, CudaUnavailable):
            return None
        return None if isinstance(found, str) else found

    def reduce(self, obj: Any) -> Any:
        return tensors.reduce(obj, self.find)

    def _copy(self, session: Session) -> bool:
        """Returns whether some are on a GPU."""
        by_gpu: dict[int, list[Copy]] = {}
        for move in self._moves:
            copy = Copy(None, move.storage.data_ptr(), move.storage.nbytes(), move.gpu, move.reference)
            by_gpu.setdefault(move.gpu, []).append(copy)
        asked = session.fences.order_for([], [move.storage for move in self._moves]) if self._asked else None
        if on_host := by_gpu.pop(-1, None):
            if any(is_page_locked(copy.source) for copy in on_host):
                (asked or self._order(session, -1)).finish()
            copy_into_pool(session, on_host)
        for gpu, copies in by_gpu.items():
            order = asked or self._order(session, gpu)
            copy_into_pool(session, copies, None if order.is_wide else order)
        return bool(by_gpu)

    def _finish(self) -> list[Arrival]:
        session, moves, arrivals = self._session, self._moves, []
        assert session is not None
        if self._copy(session) and (watcher := session.watcher):  # other streams too may be reading the old memory
            watcher.keep([move.old for move in moves if move.gpu >= 0], watcher.fence())
        for move in moves:
            if move.needs_all_users and tensors_over(move.storage) != len(move.users):
                raise Overtaken("another thread took a view of a tensor while it was being moved into a pool")
        for move in moves:
            if fences := move.reference.fences:
                move.home.add_fences(fences)
            storage, is_lent = move.take_effect()
            tensors.mark_shared(storage)
            if is_lent:
                storage.before_the_move = move.old
            if fences and not self._asked:
                order = self._order(session, move.gpu)
                arrivals.append(Arrival(session, fences, order.key, storage, move.users))
                order.keep(arrivals[-1])
        return arrivals


os.register_at_fork(after_in_child=lambda: setattr(Mover, "lock", threading.RLock()))


def _twin(tensor: Any, storage: Any) -> Any:
    if tensor.is_inference() == torch.is_inference_mode_enabled():
        return tensors.tensor_over(storage, tensors.layout_of(tensor))
    with torch.inference_mode(tensor.is_inference()):
        return tensors.tensor_over(storage, tensors.layout_of(tensor))


def find_and_move(obj: Any) -> Buffer | None:
    """For a pickle with tickets, whose fences must follow the copy."""
    with contextlib.suppress(Overtaken), Mover() as mover:
        return mover.find(obj)
    return None


def _tensors_in(obj: Any, seen: set[int]) -> Iterator[Any]:
    if id(obj) in seen:
        return
    seen.add(id(obj))
    if isinstance(obj, torch.Tensor):
        yield obj
    elif isinstance(obj, torch.nn.Module):
        gradients = [each.grad for each in obj.parameters() if each.grad is not None and is_strided(each.grad)]
        for tensor in [*obj.parameters(), *gradients, *obj.buffers()]:
            yield from _tensors_in(tensor, seen)
    elif isinstance(obj, Mapping | list | tuple | set | frozenset):
        for item in obj.values() if isinstance(obj, Mapping) else obj:
            yield from _tensors_in(item, seen)


def share_memory_(obj: T, *, pool: Pool | str | None = None) -> T:
    """Moves a tensor, a module's parameters, gradients and buffers, or those in containers, into a pool in place.

    They go into `pool`, or the built-in pool of their device. If one of them cannot move, none does.
    """
    if not isinstance(obj, torch.Tensor | torch.nn.Module | Mapping | list | tuple | set | frozenset):
        raise TypeError(f"share_memory_ takes a tensor, a module or containers of them, not a {type(obj).__name__}")
    session = session_of(pool) if isinstance(pool, Pool) else session_of_client()
    by_storage: dict[int, list[Any]] = {}
    for tensor in _tensors_in(obj, set()):
        if not is_strided(tensor):
            raise TypeError(f"cannot move a {tensor.layout} {tensor.dtype} tensor on {tensor.device} into a pool")
        by_storage.setdefault(require_storage(tensor, "move")._cdata, []).append(tensor)
    with Mover(session, chosen_pool(session, pool), asked=True) as mover:
        for known in by_storage.values():
            if isinstance(obstacle := mover.add(known[0], known), str):
                raise RuntimeError(f"cannot move a tensor of shape {tuple(known[0].shape)} into a pool: {obstacle}")
    for known in by_storage.values():
        tensors.ask_to_share(known[0].untyped_storage())
    return obj
