"""What every backing provides."""

import functools
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import ClassVar

from ipcmem.backing import headroom
from ipcmem.protocol import Kind, SegmentGrant
from ipcmem.system import driver


@dataclass
class Memory:
    """A segment as the daemon owns it."""

    fd: int
    destroy: Callable[[], None]
    descriptor: bytes = b""
    # Gives ranges (start, size) back for good. If it is there, `destroy` too needs nobody to unmap the pages.
    punch: Callable[[Iterable[tuple[int, int]]], None] | None = None


@dataclass
class Region:
    """A segment as a client has mapped it."""

    address: int
    unmap: Callable[[], None]
    gpu: int | None = None  # the GPU through which CUDA mapped it, if CUDA did


class Backing(ABC):
    """One pool's source of memory. Every method may be slow, so the daemon calls them off its loop."""

    largest_segment: ClassVar[int] = 1 << 42
    maps_readonly: ClassVar[bool] = True  # if not, a process maps each segment once, and read-only is a flag
    gives_back: ClassVar[bool] = True  # if not, a destroyed segment's memory stays with the pool
    outlives_server: ClassVar[bool] = True  # a segment's descriptor is enough for another server to go on with
    is_sparse: ClassVar[bool] = False  # a new segment lacks pages, and mapping it must not make them

    def __init__(self, kind: Kind, device: str | None) -> None:
        """Leaves CUDA alone, so that a server takes over quickly."""
        self.kind, self.device = kind, device

    @functools.cached_property
    def ordinal(self) -> int:
        return driver.ordinal_of(self.device or driver.devices()[0])

    def check(self) -> None:
        """Raises CudaUnavailable if this machine cannot share such memory."""
        if self.kind != "host":
            driver.ordinal_of(self.device or driver.devices()[0])

    def default_capacity(self) -> int:
        if self.kind == "device":
            return int(driver.call("cuDeviceTotalMem", self.ordinal))
        return headroom.total() // 2

    def room(self) -> int:
        """How much more the machine could give."""
        return headroom.on_gpu(str(self.device)) if self.kind == "device" else headroom.on_host()

    def can_take_over(self, other: "Backing") -> bool:
        """Whether a segment that the other made could serve this one's pool."""
        return self.gives_back and (type(self), self.kind, self.device) == (type(other), other.kind, other.device)

    @abstractmethod
    def create(self, size: int) -> Memory:
        """Raises PoolExhausted if the machine has no room."""

    def adopt(self, fd: int, size: int, descriptor: bytes, can_punch: bool) -> Memory:
        """The segment behind a descriptor that `create` made, in this server or an earlier one."""
        return Memory(fd, functools.partial(os.close, fd), descriptor)

    def close(self) -> None:  # noqa: B027  (most backings keep nothing but their segments)
        """Called after the last segment is destroyed."""

    @staticmethod
    @abstractmethod
    def map(segment: SegmentGrant, fd: int, readonly: bool) -> Region:
        """Maps a segment into this process. The caller closes `fd`."""
