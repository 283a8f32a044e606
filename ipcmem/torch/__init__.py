"""Shared model weights, and a DataLoader whose workers collate straight into shared memory. Needs torch."""

from ipcmem.torch._loader import DataLoader
from ipcmem.torch._modules import load_module, share_module

__all__ = ["DataLoader", "load_module", "share_module"]
