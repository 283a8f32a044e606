"""Hears of torch's graph captures on any thread and stream. `torch.compile` uses a stream of its own."""

import functools
import sys
from typing import Any

from ipcmem.client.gpu.contexts import declare_capture, note_own_capture

count = 0  # of those that have begun
_is_watching = False


def watch_torch() -> None:
    """Does nothing until torch is imported, or a second time."""
    global _is_watching
    graph = None if _is_watching else getattr(sys.modules.get("torch.cuda.graphs"), "CUDAGraph", None)
    if graph is None:
        return
    _is_watching, begin = True, graph.capture_begin

    @functools.wraps(begin)
    def capture_begin(*arguments: Any, **options: Any) -> Any:
        global count
        count += 1
        declare_capture(1)
        try:
            result = begin(*arguments, **options)
            note_own_capture()
            return result
        finally:
            declare_capture(-1)

    graph.capture_begin = capture_begin
