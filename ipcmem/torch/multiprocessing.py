"""torch.multiprocessing, with the tensors that it sends moved into ipcmem's pools.

Every name that is not defined here is torch.multiprocessing's own.
"""

import importlib as _importlib
import sys as _sys
from typing import Any

import torch.multiprocessing as _torch

from ipcmem.client.objects import tensors as _tensors
from ipcmem.torch._contexts import Process as Process
from ipcmem.torch._contexts import _Context, get_context
from ipcmem.torch._moving import find_and_move as _find_and_move

__all__ = list(_torch.__all__)

for _name in ("pool", "queue", "reductions", "spawn"):  # so that they can be imported through this module too
    _sys.modules[f"{__name__}.{_name}"] = _importlib.import_module(f"torch.multiprocessing.{_name}")


def Queue(maxsize: int = 0) -> Any:
    return get_context().Queue(maxsize)


def JoinableQueue(maxsize: int = 0) -> Any:
    return get_context().JoinableQueue(maxsize)


def SimpleQueue() -> Any:
    return get_context().SimpleQueue()


def Pipe(duplex: bool = True) -> Any:
    return _Context().Pipe(duplex)  # as in multiprocessing, it leaves the start method open


def Pool(
    processes: int | None = None, initializer: Any = None, initargs: Any = (), maxtasksperchild: int | None = None
) -> Any:
    return get_context().Pool(processes, initializer, initargs, maxtasksperchild)


def spawn(*arguments: Any, **options: Any) -> Any:
    """Takes the arguments of torch.multiprocessing.spawn."""
    with _tensors.finding_with(_find_and_move):
        return _torch.spawn(*arguments, **options)


def start_processes(*arguments: Any, **options: Any) -> Any:
    """Takes the arguments of torch.multiprocessing.start_processes."""
    with _tensors.finding_with(_find_and_move):
        return _torch.start_processes(*arguments, **options)


def __getattr__(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(_torch, name)


def __dir__() -> list[str]:
    return [name for name in dir(_torch) if not name.startswith("_")]
