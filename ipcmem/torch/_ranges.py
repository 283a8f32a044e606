"""Addresses that stay the same while the memory behind them comes and goes."""

import contextlib
import ctypes
import functools
import mmap
import os
import threading
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from ipcmem.backing import headroom, pages, virtual
from ipcmem.client.fences import tending
from ipcmem.client.fences.fences import synchronize
from ipcmem.client.gpu.contexts import capture_in_progress
from ipcmem.client.gpu.streams import is_idle
from ipcmem.client.references.mapping import Vacancy
from ipcmem.errors import IpcMemError, PoolExhausted
from ipcmem.settings.sizes import format_size
from ipcmem.system import driver

_MADV_HUGEPAGE = 14
_CAPTURE_SECONDS = 0.05  # between looks at whether a capture has ended

_spans: "weakref.WeakKeyDictionary[Range, range]" = weakref.WeakKeyDictionary()


def is_in_a_range(address: int) -> bool:
    return any(address in span for span in list(_spans.values()))


class Range(ABC):
    """It begins with no memory, and ends with the last tensor over it."""

    def __init__(self, address: int, size: int) -> None:
        self.address, self.size, self._is_filled = address, size, False
        _spans[self] = range(address, address + size)

    def _interface(self) -> dict[str, Any]:
        return {"version": 3, "data": (self.address, False), "shape": (self.size,), "typestr": "|u1"}

    @abstractmethod
    def storage(self) -> Any:
        """All of it, for torch. It must have memory."""

    def fill(self) -> None:
        """Gives it memory, with any bytes, unless it has some. Raises PoolExhausted."""
        try:
            if not self._is_filled:
                self._take_memory()
                self._is_filled = True
        except PoolExhausted as error:
            raise PoolExhausted(
                f"a mirror needs {format_size(self.size)} for its weights, but {error}. Put another to sleep first"
            ) from None

    def vacate(self) -> None:
        """Gives that back, once no queued work can use it. From then on any access faults."""
        if self._is_filled:
            self._await_work()
            self._is_filled = False
            self._give_memory_back()

    def _await_work(self) -> None:  # noqa: B027  (nothing is queued on the host)
        pass

    @abstractmethod
    def _take_memory(self) -> None: ...

    @abstractmethod
    def _give_memory_back(self) -> None: ...


class HostRange(Range):
    def __init__(self, size: int) -> None:
        region = pages.reserve(size)
        super().__init__(region.address, size)
        weakref.finalize(self, region.unmap).atexit = False
        pages.libc.madvise(self.address, size, _MADV_HUGEPAGE)
        self._vacancy: Vacancy | None = None

    def storage(self) -> Any:
        array = np.asarray(SimpleNamespace(__array_interface__=self._interface(), owner=self))
        return torch.from_numpy(array).untyped_storage()

    def _take_memory(self) -> None:
        if self.size > (room := headroom.on_host()):
            raise PoolExhausted(f"the machine or this process's cgroup has {format_size(room)} to spare")
        if pages.libc.mprotect(self.address, self.size, mmap.PROT_READ | mmap.PROT_WRITE):
            raise PoolExhausted(f"the kernel refused the memory ({os.strerror(ctypes.get_errno())})")
        self._vacancy = None

    def _give_memory_back(self) -> None:
        self._vacancy = Vacancy(self.address, self.size)
        pages.libc.mprotect(self.address, self.size, pages.PROT_NONE)  # or the weights would read as zeros
        pages.libc.madvise(self.address, self.size, mmap.MADV_DONTNEED)


class DeviceRange(Range):
    def __init__(self, size: int, gpu: int) -> None:
        driver.require(gpu, "VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED")
        size, self._gpu = virtual.whole_granules(size, gpu), gpu
        with driver.context(gpu):
            super().__init__(int(driver.call("cuMemAddressReserve", size, 0, 0, 0)), size)
        self._mapped, reserved = contextlib.ExitStack(), contextlib.ExitStack()
        reserved.callback(driver.call, "cuMemAddressFree", self.address, size)
        reserved.push(self._mapped)
        weakref.finalize(self, _free_after_work, os.getpid(), functools.partial(_close, reserved, gpu)).atexit = False

    def storage(self) -> Any:
        array = SimpleNamespace(__cuda_array_interface__=self._interface(), owner=self)
        return torch.as_tensor(array, device=f"cuda:{self._gpu}").untyped_storage()

    def _take_memory(self) -> None:
        with driver.context(self._gpu):
            self._mapped.close()  # what an interrupted call has left
            try:
                handle = self._create()
            except PoolExhausted:
                free = driver.call("cuMemGetInfo")
                raise PoolExhausted(f"cuda:{self._gpu} has {format_size(free)} free") from None
            virtual.map_handle(handle, self.address, self.size, self._gpu, False, self._mapped)

    def _create(self) -> Any:
        with contextlib.suppress(PoolExhausted):
            return virtual.new_handle(self.size, self._gpu)
        torch.cuda.empty_cache()  # as torch's own allocator does before it gives up
        return virtual.new_handle(self.size, self._gpu)

    def _await_work(self) -> None:
        synchronize()

    def _give_memory_back(self) -> None:
        _close(self._mapped, self._gpu)


def _close(steps: contextlib.ExitStack, gpu: int) -> None:
    with driver.context(gpu):
        steps.close()


def _free_after_work(pid: int, free: Callable[[], None]) -> None:
    """A drop waits for no GPU work, so a thread does."""

    def finish(*steps: Callable[[], object]) -> None:
        with contextlib.suppress(IpcMemError):  # after a kernel's fault, every driver call fails
            for step in steps:
                while capture_in_progress():
                    time.sleep(_CAPTURE_SECONDS)
                step()

    if os.getpid() != pid:
        return
    if is_idle():
        return finish(free)
    with contextlib.suppress(RuntimeError):  # Python is ending
        threading.Thread(target=finish, args=(tending.await_contexts, free), name="ipcmem-mirror", daemon=True).start()
