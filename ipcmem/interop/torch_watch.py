"""Importing this begins to watch torch, which the program has imported."""

import gc
import sys

from ipcmem.interop import libraries, torch_exports, torch_streams


def _begin() -> None:
    torch = sys.modules["torch"]
    if not isinstance(getattr(torch, "Tensor", None), type):  # a mock, as in a build of documentation
        return
    if libraries.is_too_old("torch"):  # which the first call that needs it says
        return
    existing = gc.get_objects() if torch.cuda.is_initialized() else []
    torch_streams.watch(torch, existing)
    torch_exports.watch(torch, existing)


_begin()
