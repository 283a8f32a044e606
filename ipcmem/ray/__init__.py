"""Tensors between Ray's actors by reference, and objects into the store of every node. Needs Ray."""

import importlib.util

if importlib.util.find_spec("ray") is None:
    raise ModuleNotFoundError('ipcmem.ray needs Ray: run `pip install "ipcmem[ray]"`', name="ray")

from ipcmem.ray._broadcast import broadcast
from ipcmem.ray._registering import register

__all__ = ["broadcast", "register"]
