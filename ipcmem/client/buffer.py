"""An array in shared memory."""

from typing import Any

import numpy.typing as npt

from ipcmem.client import copying
from ipcmem.client.handle import AllocationHandle
from ipcmem.client.pool import Pool, pool_by_id
from ipcmem.errors import IpcMemError
from ipcmem.interop import foreign, views
from ipcmem.ledger import core


class Buffer(core.View):
    """An array in a pool. Pickling it sends a reference, never the bytes.

    It has no close(): like any array, it goes with the last reference to it or to a view of it, in any process.
    """

    __slots__ = ()
    __module__ = "ipcmem"

    @property
    def pool(self) -> Pool:
        pool_id = self._hold.place[0]
        return pool_by_id(self._hold.holder, pool_id)

    # Views. `numpy()` and `ptr` are native.

    def torch(self) -> Any:
        """The bytes as a torch tensor, without a copy."""
        return views.to_torch(self)

    def cupy(self) -> Any:
        """The bytes of a device or pinned buffer as a CuPy array, without a copy."""
        return views.to_cupy(copying.for_kernels(self))

    def cuda_core(self) -> Any:
        """The bytes of a device or pinned buffer as a cuda.core Buffer, which `launch` takes as an argument."""
        return views.to_cuda_core(copying.for_kernels(self))

    def allocation_handle(self) -> AllocationHandle:
        """A descriptor, an offset and sizes, for code that maps the memory by itself."""
        return AllocationHandle(self)

    def copy_to_host(self) -> npt.NDArray[Any]:
        """A private numpy copy, made after this process's own GPU work on the buffer."""
        return copying.to_host(copying.source(self))

    # Ordering

    @property
    def ready(self) -> bool:
        """Whether an access would go ahead, or raise, without waiting for the sender's GPU work."""
        return self._hold.ready

    def wait(self, timeout: float | None = None) -> bool:
        """Waits for the sender's GPU work, as the first access does. Returns False if the time runs out."""
        return self._hold.wait(core.deadline(timeout))

    def use_stream(self, stream: object) -> None:
        """Declares that this process's GPU work on the buffer is on that stream, so fences wait for no other."""
        info = self.pool._info
        if info.kind == "host":
            foreign.stream_handle(stream)
        else:
            self._hold.holder.fences.narrow(self._hold, stream, info.device)

    def __copy__(self) -> "Buffer":
        return core.make_view(self._hold, self.shape, self.dtype, self._offset, self.strides, self.readonly)

    def __deepcopy__(self, memo: object) -> "Buffer":
        return self.pool.copy_from(self)

    def __repr__(self) -> str:
        try:
            where = f"in {self.pool.name!r}"
        except IpcMemError as error:
            where = f"({type(error).__name__})"
        return f"<ipcmem.Buffer {self.shape} {self.dtype} {where}{', read-only' * self.readonly}>"
