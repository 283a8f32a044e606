"""multiprocessing's contexts, processes and pipes, which move the tensors that they send."""

import abc
import multiprocessing
from multiprocessing import connection, context
from typing import Any

from ipcmem.client.objects import tensors
from ipcmem.torch import _pool, _queues
from ipcmem.torch._moving import find_and_move


class Connection(connection.Connection):
    def send(self, obj: object) -> None:
        with tensors.finding_with(find_and_move):
            super().send(obj)

    def __reduce__(self) -> Any:
        return _load_connection, connection.reduce_connection(self)[1]  # type: ignore[attr-defined]


def _load_connection(descriptor: Any, readable: bool, writable: bool) -> Connection:
    return Connection(descriptor.detach(), readable, writable)


class _Moving(multiprocessing.process.BaseProcess, metaclass=abc.ABCMeta):
    def start(self) -> None:
        with tensors.finding_with(find_and_move):
            super().start()

    @classmethod
    def __subclasshook__(cls, other: type) -> Any:
        """In torch's module these are multiprocessing's own classes, so its processes are their instances."""
        return issubclass(other, cls.__bases__[-1]) if cls.__module__ == __name__ else NotImplemented


# A process is named after its class, so these keep multiprocessing's names.


class Process(_Moving, context.Process):
    pass


class ForkProcess(_Moving, context.ForkProcess):
    pass


class SpawnProcess(_Moving, context.SpawnProcess):
    pass


class ForkServerProcess(_Moving, context.ForkServerProcess):
    pass


class _Context(context.BaseContext):
    """As in multiprocessing, a queue or a pool settles the start method, and a pipe leaves it open."""

    def get_context(self, method: str | None = None) -> Any:
        return self if method is None else get_context(method)

    def Queue(self, maxsize: int = 0) -> Any:
        return _queues.Queue(maxsize, ctx=self.get_context())

    def JoinableQueue(self, maxsize: int = 0) -> Any:
        return _queues.JoinableQueue(maxsize, ctx=self.get_context())

    def SimpleQueue(self) -> Any:
        return _queues.SimpleQueue(ctx=self.get_context())

    def Pipe(self, duplex: bool = True) -> Any:
        ends = connection.Pipe(duplex)
        for end in ends:
            end.__class__ = Connection
        return ends

    def Pool(
        self,
        processes: int | None = None,
        initializer: Any = None,
        initargs: Any = (),
        maxtasksperchild: int | None = None,
    ) -> Any:
        return _pool.Pool(processes, initializer, initargs, maxtasksperchild, context=self.get_context())


class DefaultContext(_Context):
    def get_context(self, method: str | None = None) -> Any:
        return get_context(method)


class ForkContext(_Context, context.ForkContext):
    Process = ForkProcess


class SpawnContext(_Context, context.SpawnContext):
    Process = SpawnProcess


class ForkServerContext(_Context, context.ForkServerContext):
    Process = ForkServerProcess


_CONTEXTS = {"fork": ForkContext(), "spawn": SpawnContext(), "forkserver": ForkServerContext()}


def get_context(method: str | None = None) -> _Context:
    """Without a method, that of `set_start_method`, which this module has in common with multiprocessing."""
    return _CONTEXTS[multiprocessing.get_context(method).get_start_method()]
