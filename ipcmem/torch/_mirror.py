"""One process's own copy of a stored model, at addresses that never change."""

import contextlib
import os
import threading
import weakref
from collections.abc import Iterator
from typing import Any, NoReturn

import torch

from ipcmem.client import Client
from ipcmem.client.gpu.contexts import capture_in_progress
from ipcmem.client.session.segments import mapping_lazily
from ipcmem.client.store import next_version
from ipcmem.settings.sizes import format_size
from ipcmem.system import driver
from ipcmem.torch import _sleeping
from ipcmem.torch._modules import refusing
from ipcmem.torch._versions import Version, version_of

_locks: weakref.WeakSet[Any] = weakref.WeakSet()
_forking = threading.local()


def _hold_all() -> None:
    """So that a forked child finds each mirror between two steps."""
    _forking.held = contextlib.ExitStack()
    for lock in sorted(_locks, key=id):
        _forking.held.enter_context(lock)


def _let_go() -> None:
    _forking.held.close()


os.register_at_fork(before=_hold_all, after_in_parent=_let_go, after_in_child=_let_go)


def _device(device: object) -> Any:
    if str(device).partition(":")[0] == "cpu":
        return torch.device("cpu")
    try:
        gpu = driver.uuid_of(driver.current_if_bare(device))
    except ValueError:
        raise ValueError(f'device {device!r} is neither "cpu" nor a GPU, such as "cuda" or "cuda:1"') from None
    return torch.device("cuda", driver.ordinal_of(gpu))


class Mirror:
    """A writable copy of the model in `client.store[name]`, which can sleep, wake and follow newer versions in place.

    The name holds a module from `share_module` or `broadcast`, or a state dict, which needs `module`. That may be on
    the meta device, and keeps its dtypes. `timeout` is how long to wait for the name.
    """

    __module__ = "ipcmem.torch"

    def __init__(
        self, client: Client, name: str, module: Any = None, *, device: object = "cuda", timeout: float | None = 0
    ) -> None:
        if module is not None and not isinstance(module, torch.nn.Module):
            raise TypeError(f"a Mirror loads into a torch.nn.Module, not a {type(module).__name__}")
        self._store, self._name, self._device = client.store, name, _device(device)
        self._lock, self._is_asleep = threading.RLock(), False
        _locks.add(self._lock)
        self._version = self._newer(0, timeout)
        with self._changing("make"):
            self._replica = self._version.replicate(module, self._device)

    @property
    def module(self) -> Any:
        return self._replica.module

    @property
    def version(self) -> int:
        """Of the stored value that the module has, or will have when it wakes."""
        return self._version.number

    @property
    def asleep(self) -> bool:
        return self._is_asleep

    def _newer(self, number: int, timeout: float | None) -> Version:
        with mapping_lazily():
            return version_of(self._name, *next_version(self._store, self._name, number, timeout))

    @contextlib.contextmanager
    def _changing(self, verb: str) -> Iterator[None]:
        is_on_gpu = self._device.type == "cuda"
        if is_on_gpu and capture_in_progress():
            raise RuntimeError(f"cannot {verb} a Mirror during a CUDA graph capture")
        on_device = torch.cuda.device(self._device) if is_on_gpu else contextlib.nullcontext()
        with self._lock, on_device, torch.inference_mode(False), torch.no_grad(), refusing(self._name):
            torch.clear_autocast_cache()  # which has casts of the weights as they were
            yield

    def _fall_asleep(self) -> None:
        self._is_asleep = True
        _sleeping.set_barred(self.module, self._replica.in_range(), True)
        self._replica.memory.vacate()

    def sleep(self) -> None:
        """Gives the weights' memory back, after the work that is queued. What this process wrote to them is lost."""
        with self._changing("put to sleep"):
            if not self._is_asleep:
                self._replica.reclaim_slots()
            self._fall_asleep()

    def wake(self) -> None:
        """Brings its version back, at the same addresses and on the current stream. If it raises, it sleeps on."""
        with self._changing("wake"):
            if not self._is_asleep:
                return
            try:
                self._replica.memory.fill()
                _sleeping.set_barred(self.module, self._replica.in_range(), False)
                self._replica.reclaim_slots()
                self._version.load(self._replica, is_blank=True)
                self._is_asleep = False
            except BaseException:
                self._fall_asleep()
                raise

    def refresh(self, timeout: float | None = 0) -> bool:
        """Copies a newer version in place, on the current stream. Returns False if none came in time.

        Asleep, it only chooses that version. If it raises, the module has the version that it had.
        """
        try:
            newer = self._newer(self.version, timeout)
        except TimeoutError:
            return False
        with self._changing("refresh"):
            if newer.number <= self.version:  # another thread was quicker
                return False
            newer.succeed(self._version, self._replica)
            if self._is_asleep:
                self._version = newer
                return True
            self._replica.reclaim_slots()
            try:
                newer.load(self._replica, is_blank=False)
                self._version = newer
            except BaseException:  # half of each version would be no model at all
                self._version.load(self._replica, is_blank=False)
                raise
        return True

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Mirror is one process's own: send the client, and make another Mirror there")

    def __repr__(self) -> str:
        state = f"{format_size(self._replica.memory.size)} on {self._device}{', asleep' * self.asleep}"
        return f"<ipcmem.torch.Mirror of {self._name!r}, version {self.version}: {state}>"
