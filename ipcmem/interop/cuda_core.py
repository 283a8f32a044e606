"""cuda.core's buffers and memory resources. Importing this imports cuda.core."""

from typing import Any

from ipcmem.interop.strided import Strided
from ipcmem.system import driver

_core = driver.core()


def view(array: Strided) -> Any:
    """A new object each time: its close() would otherwise free the bytes under another caller."""
    if array.nbytes and not array.contiguous:
        raise ValueError(f"a cuda.core Buffer is contiguous, and this one has strides {array.strides}")
    with driver.context(array.device or 0):
        return _core.Buffer.from_handle(array.address, array.nbytes, owner=array.owner)


class PoolResource(_core.MemoryResource):  # type: ignore[misc,name-defined]
    """A release is fenced like any other, so it needs no stream to be safe."""

    def __init__(self, pool: Any, gpu: str | None) -> None:
        self._pool, self._gpu = pool, gpu
        self._buffers: dict[int, Any] = {}

    def allocate(self, size: int, *, stream: Any = None) -> Any:
        buffer = self._pool.empty(size)
        if not self.is_device_accessible:
            self._buffers[buffer.ptr] = buffer
            return _core.Buffer.from_handle(buffer.ptr, size, mr=self)
        with driver.context(self.device_id if self.device_id >= 0 else driver.current_device()):
            self._buffers[buffer.ptr] = buffer
            return _core.Buffer.from_handle(buffer.ptr, size, mr=self, stream=stream)

    def deallocate(self, ptr: Any, size: int, *, stream: Any = None) -> None:
        del self._buffers[int(ptr)]

    @property
    def is_device_accessible(self) -> bool:
        return bool(self._pool.kind != "host")

    @property
    def is_host_accessible(self) -> bool:
        return bool(self._pool.kind != "device")

    @property
    def is_managed(self) -> bool:
        return False

    @property
    def device_id(self) -> int:
        return -1 if self._gpu is None else driver.ordinal_of(self._gpu)
