"""This process's two streams on each GPU. Making one can wait for the running kernels, and hold up every launch."""

from ipcmem.client.gpu.contexts import capture_in_progress
from ipcmem.client.gpu.streams import streams_if_idle
from ipcmem.system import driver

_side: dict[int, int] = {}
_free: dict[int, int] = {}


def prepare(gpu: int) -> bool:
    """Makes both, if the process has no GPU work. Returns whether it has them."""
    if gpu not in _free:
        driver.primary_context(gpu)
        if made := streams_if_idle(gpu, 2 - (gpu in _side)):
            _side.setdefault(gpu, made[0])
            _free.setdefault(gpu, made[-1])
    return gpu in _free


def side(gpu: int) -> int:
    """For a send that follows every stream, and so may wait for them all."""
    if gpu not in _side and not prepare(gpu):
        _side.setdefault(gpu, driver.new_stream(gpu))
    return _side[gpu]


def free(gpu: int, otherwise: int = driver.LEGACY_STREAM) -> int:
    """For copies that the CPU waits for. It follows none of the program's streams."""
    if not prepare(gpu) and capture_in_progress():  # which the legacy stream could ruin
        _free.setdefault(gpu, driver.new_stream(gpu))
    return _free.get(gpu, otherwise)


def any_made(gpu: int) -> int:
    """To ask the driver about, without making one."""
    return _side.get(gpu, driver.LEGACY_STREAM)
