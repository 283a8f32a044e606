"""Tensors and model weights in shared memory, and a DataLoader whose workers collate straight into it. Needs torch."""

from ipcmem.interop import libraries as _libraries

_libraries.load("torch")  # first, since one that is too old would fail below in words of its own

from ipcmem.torch._loader import DataLoader
from ipcmem.torch._mirror import Mirror
from ipcmem.torch._modules import load_module, share_module
from ipcmem.torch._moving import share_memory_

__all__ = ["DataLoader", "Mirror", "load_module", "share_memory_", "share_module"]
