"""torch.multiprocessing, with the tensors that it sends moved into ipcmem's pools.

Every name that is not defined here is torch.multiprocessing's own.
"""

import importlib as _importlib
import sys as _sys
from typing import Any

import torch.multiprocessing as _torch

from ipcmem.client.objects import tensors as _tensors
from ipcmem.torch._contexts import DefaultContext as _DefaultContext
from ipcmem.torch._contexts import Process as Process
from ipcmem.torch._contexts import get_context as get_context
from ipcmem.torch._moving import find_and_move as _find_and_move

__all__ = list(_torch.__all__)

for _name in ("pool", "queue", "reductions", "spawn"):  # so that they can be imported through this module too
    _sys.modules[f"{__name__}.{_name}"] = _importlib.import_module(f"torch.multiprocessing.{_name}")

_default = _DefaultContext()
Queue = _default.Queue
JoinableQueue = _default.JoinableQueue
SimpleQueue = _default.SimpleQueue
Pipe = _default.Pipe
Pool = _default.Pool

_moving = _tensors.finding_with(_find_and_move)
spawn = _moving(_torch.spawn)
start_processes = _moving(_torch.start_processes)


def __getattr__(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(_torch, name)


def __dir__() -> list[str]:
    return [name for name in dir(_torch) if not name.startswith("_")]
