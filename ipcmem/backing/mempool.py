"""cuda.core's IPC-enabled memory resources, for programs written on cuda.core.

A pool is one resource, and a segment is one allocation from it. The resource keeps freed memory for its next
allocation, and gives it to the machine only when the pool is removed.
"""

import contextlib
import functools
import pickle
import threading
import weakref
from collections.abc import Iterator
from typing import Any
from uuid import UUID

from ipcmem.backing import headroom, virtual
from ipcmem.backing.base import Backing, Memory, Region
from ipcmem.errors import CudaUnavailable, IpcMemError, PoolExhausted
from ipcmem.protocol import Kind, SegmentGrant
from ipcmem.settings.sizes import GiB
from ipcmem.system import driver

# The driver wants each resource imported once per process. A pool's UUID can be registered again, for new
# memory, so the key is the daemon's own name for the resource.
_imported: "weakref.WeakValueDictionary[UUID, Any]" = weakref.WeakValueDictionary()
_importing = threading.RLock()


@contextlib.contextmanager
def _cuda_core(ordinal: int) -> Iterator[Any]:
    with driver.context(ordinal):
        try:
            yield driver.core()
        except IpcMemError:
            raise
        except Exception as error:
            if "OUT_OF_MEMORY" in str(error):
                raise PoolExhausted("the CUDA memory pool is out of memory") from None
            raise CudaUnavailable(f"cuda.core cannot share a memory pool here: {error}") from error


def _stream() -> Any:
    """Making one of our own could hold up a worker's launches."""
    return driver.core().LEGACY_DEFAULT_STREAM


def _free(allocation: Any, ordinal: int) -> None:
    with _cuda_core(ordinal):
        allocation.close(_stream())
        _stream().sync()


class Mempool(Backing):
    largest_segment = 4 * GiB  # importing a larger allocation crashes the importer
    maps_readonly = gives_back = outlives_server = False

    def __init__(self, kind: Kind, device: str | None) -> None:
        super().__init__(kind, device)
        self._resource: Any = None
        self._opening = threading.Lock()

    def check(self) -> None:
        """Makes the resource."""
        driver.require(self.ordinal, "MEMORY_POOLS_SUPPORTED")
        with self._opening, _cuda_core(self.ordinal) as core:
            if self._resource is not None:
                return
            if self.kind == "device":
                options = core.DeviceMemoryResourceOptions(ipc_enabled=True)
                resource = core.DeviceMemoryResource(self.ordinal, options)
            else:
                resource = core.PinnedMemoryResource(core.PinnedMemoryResourceOptions(ipc_enabled=True))
            self._fd, self._resource = int(resource.allocation_handle), resource

    def create(self, size: int) -> Memory:
        self.check()
        room = headroom.claim(size) if self.kind == "pinned" else contextlib.nullcontext()
        with room, _cuda_core(self.ordinal):
            allocation = self._resource.allocate(size, stream=_stream())
            _stream().sync()
            descriptor = self._resource.uuid.bytes + pickle.dumps(allocation.ipc_descriptor)
        return Memory(self._fd, functools.partial(_free, allocation, self.ordinal), descriptor)

    def close(self) -> None:
        if self._resource is not None:
            with _cuda_core(self.ordinal):
                self._resource.close()

    @staticmethod
    def map(segment: SegmentGrant, fd: int, readonly: bool) -> Region:
        pool = segment.pool
        ordinal = driver.ordinal_of(pool.device) if pool.device else driver.current_device()
        key = UUID(bytes=segment.descriptor[:16])
        with _importing, _cuda_core(ordinal) as core:
            resource = _imported.get(key)
            if resource is None:
                if pool.kind == "device":
                    resource = core.DeviceMemoryResource.from_allocation_handle(ordinal, fd)
                    for peer in driver.peers_of(ordinal):
                        with contextlib.suppress(IpcMemError):
                            driver.call("cuMemPoolSetAccess", resource.handle, [virtual.access(peer)], 1)
                else:
                    resource = core.PinnedMemoryResource.from_allocation_handle(fd)
                    # Without this, kernels fault on the memory and copies run at the pageable rate.
                    gpus = [virtual.access(n) for n in range(len(driver.devices()))]
                    driver.call("cuMemPoolSetAccess", resource.handle, gpus, len(gpus))
                resource.register(pool.uuid)
                _imported[key] = resource
            descriptor = ipc_descriptor(segment)
            allocation = core.Buffer.from_ipc_descriptor(resource, descriptor, stream=_stream())
        return Region(int(allocation.handle), functools.partial(_free, allocation, ordinal), ordinal)


def ipc_descriptor(segment: SegmentGrant) -> Any:
    return pickle.loads(segment.descriptor[16:])
