"""Guards a moved CUDA tensor until its copy has run.

The copy is queued on the current stream, and the tensor has its new address at once. Work on another stream, which the
program may have ordered after the tensor's last write and not after the send, could overtake the copy. So while that
can happen the tensor is of a subclass, which lets the CPU wait for the copy if another stream comes to use it.
"""

import types
import weakref
from collections import deque
from typing import Any

import torch
from torch.utils import _pytree

from ipcmem.client.session.session import Session
from ipcmem.interop import torch_exports, torch_streams
from ipcmem.interop.torch import current_stream, tensors_over
from ipcmem.interop.torch_streams import Key
from ipcmem.system import driver


class Arrival:
    """One storage on its way. Its fencer keeps this until the copy has run."""

    __slots__ = "__weakref__", "_fences", "_is_guarded", "_session", "_stream", "_users", "storage"

    def __init__(self, session: Session, fences: tuple[int, ...], stream: Key, storage: Any, users: list[Any]) -> None:
        self._session, self._fences, self._stream = session, fences, stream
        self.storage, self._users = weakref.ref(storage), [weakref.ref(user) for user in users]
        self._is_guarded = False
        while _pending and _pending[0]() is None:
            _pending.popleft()
        _pending.append(weakref.ref(self))

    def guard_against_threads(self) -> None:
        """They need no switch to be on another stream."""
        if self._stream[1] != driver.LEGACY_STREAM or torch_streams.current_anywhere():
            self.guard()

    def guard(self) -> None:
        if not self._is_guarded:
            self._is_guarded = True
            weakref.finalize(self, _change_class, self._users, _Guarded, torch.Tensor).atexit = False
            _change_class(self._users, torch.Tensor, _Guarded)
            self.wait_unless_guarded()

    def wait_unless_guarded(self) -> None:
        storage = self.storage()
        if storage is not None and tensors_over(storage) > sum(type(user()) is _Guarded for user in self._users):
            self.wait()

    def is_on_current_stream(self) -> bool:
        return current_stream(self._stream[0]) == self._stream[1]

    def wait(self) -> None:
        self._session.fences.wait(self._fences)
        if self._is_guarded:
            _change_class(self._users, _Guarded, torch.Tensor)


def _change_class(users: "list[weakref.ref[Any]]", old: type, new: type) -> None:
    for user in users:
        if type(tensor := user()) is old:
            tensor.__class__ = new


_pending: "deque[weakref.ref[Arrival]]" = deque()


def _arrivals() -> list[Arrival]:
    return [arrival for alive in tuple(_pending) if (arrival := alive())]


def _arrivals_of(tensors: list[Any]) -> list[Arrival]:
    with torch._C.DisableTorchFunctionSubclass():
        storages = {id(tensor.untyped_storage()) for tensor in tensors}
    return [arrival for arrival in _arrivals() if id(arrival.storage()) in storages]


class _Guarded(torch.Tensor):  # type: ignore[misc]
    @classmethod
    def __torch_function__(cls, function: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        guarded = [leaf for leaf in _pytree.tree_leaves((args, kwargs)) if type(leaf) is cls]
        arrivals = _arrivals_of(guarded)
        # Python code, or another subclass, would see what class it has.
        is_plain = not isinstance(function, types.FunctionType) and set(kinds) <= {cls, torch.Tensor}
        if arrivals and is_plain and all(arrival.is_on_current_stream() for arrival in arrivals):
            with torch._C.DisableTorchFunctionSubclass():
                result = function(*args, **kwargs or {})
            for arrival in arrivals:
                arrival.wait_unless_guarded()  # the result may be a view
            return result
        for arrival in arrivals if guarded else _arrivals():
            arrival.wait()
        for tensor in guarded:
            tensor.__class__ = torch.Tensor
        return function(*args, **kwargs or {})

    def __reduce_ex__(self, protocol: Any) -> Any:
        """As a plain tensor's. A send carries the copy's fence."""
        for arrival in _arrivals_of([self]):
            if not arrival.is_on_current_stream():
                arrival.wait()
        with torch._C.DisableTorchFunctionSubclass():
            plain = self.detach().requires_grad_(self.requires_grad)
        vars(plain).update(vars(self))
        return plain.__reduce_ex__(protocol)


def _guard_all(_: object) -> None:
    for arrival in _arrivals() if _pending else ():
        arrival.guard()


def _await_export(storage: Any) -> None:
    for arrival in _arrivals():
        if arrival.storage() is storage:
            arrival.wait()


torch_streams.listeners.append(_guard_all)
torch_exports.listeners.append(_await_export)
