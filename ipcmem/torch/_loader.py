"""torch's DataLoader, without its two copies: into fresh shared memory, and from there into pinned memory."""

import inspect
import sys
from typing import Any, TypeVar

import torch
import torch.utils.data

from ipcmem.client import Client, Pool, connect
from ipcmem.client.client import session_of_client
from ipcmem.client.memory.pool import chosen_pool
from ipcmem.errors import CudaUnavailable
from ipcmem.system import driver
from ipcmem.torch._batches import Parted
from ipcmem.torch._stacking import Blocks, collate_into, pinned_tensor

Sample = TypeVar("Sample", covariant=True)


class _Collate:
    """Gives the batch that the loader's own collate function would."""

    def __init__(self, given: Any, pool: Pool, has_named_pool: bool, has_workers: bool, pins: bool) -> None:
        self.inner: Any = given.inner if isinstance(given, _Collate) else given
        self._pool, self._has_named_pool, self._has_workers, self._pins = pool, has_named_pool, has_workers, pins

    def __call__(self, samples: Any) -> Any:
        in_worker = torch.utils.data.get_worker_info() is not None  # perhaps that of a loader around this one
        is_default, blocks = self.inner is torch.utils.data.default_collate, Blocks(self._pool)
        if in_worker and self._has_workers:
            batch = collate_into(blocks.tensor, samples, in_worker=True) if is_default else self.inner(samples)
            return Parted(batch, blocks, self._pins)
        # Here only what the default collate makes can lie elsewhere. Anything else may be the dataset's own.
        if is_default and not in_worker and (self._has_named_pool or torch.cuda.is_initialized()):
            return collate_into(blocks.tensor if self._has_named_pool else pinned_tensor, samples, in_worker=False)
        return self.inner(samples)


class _AsSeenByIterators:
    """The loader with our collating. Its own attributes stay as given, since frameworks build new loaders from them."""

    def __init__(self, loader: "DataLoader[Any]", collate_fn: _Collate, pin_memory: bool) -> None:
        self._loader, self.collate_fn, self.pin_memory = loader, collate_fn, pin_memory

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)


class DataLoader(torch.utils.data.DataLoader[Sample]):  # type: ignore[misc]
    """Takes torch's arguments and gives torch's batches. Workers fill pinned memory, or without a GPU host memory.

    `client` defaults to `ipcmem.connect()`, and `pool` names another pinned or host pool to use. Without workers, the
    default collate fills `pool` if there is one, and else torch's own pinned memory once torch uses CUDA.
    """

    client: Client | None = None
    pool: Pool | str | None = None

    def __init__(
        self, *arguments: Any, client: Client | None = None, pool: Pool | str | None = None, **options: Any
    ) -> None:
        super().__init__(*arguments, **options)
        self.__dict__.update({name: given for name, given in (("client", client), ("pool", pool)) if given is not None})
        if client is None and isinstance(pool, Pool):
            chosen = pool
        else:
            client = client or connect()
            chosen = chosen_pool(session_of_client(client), pool) or _best_pool(client)
        if chosen.kind == "device":
            raise ValueError(f"workers never touch CUDA, so they cannot fill the device pool {chosen.name!r}")
        self._chosen_pool, self._has_named_pool = chosen, pool is not None

    @property
    def collate_fn(self) -> Any:
        """As it was given, except to Accelerate.

        That copies the attributes into a loader of its own class, and has no hook for a subclass. The collate
        function is the only thing through which that loader can go on filling a pool.
        """
        asker = sys._getframe(1).f_globals.get("__name__", "")
        return self._our_collate(pins=False) if asker.startswith("accelerate.") else self.__dict__["collate_fn"]

    @collate_fn.setter
    def collate_fn(self, function: Any) -> None:
        self.__dict__["collate_fn"] = function

    def _our_collate(self, pins: bool) -> _Collate:
        return _Collate(self.collate_fn, self._chosen_pool, self._has_named_pool, self.num_workers > 0, pins)

    def _get_iterator(self) -> Any:
        if is_pinned := self.pin_memory and self._chosen_pool.kind == "pinned" and torch.cuda.is_available():
            # Memory is registered only in a process that uses CUDA, and torch would copy a batch that is not.
            driver.primary_context(torch.cuda.current_device())
        # torch's pinning thread would have nothing to copy, and would only compete with the loop for the GIL.
        pins = is_pinned and self.num_workers > 0
        seen = _AsSeenByIterators(self, self._our_collate(pins), self.pin_memory and not pins)
        return torch.utils.data.DataLoader._get_iterator(seen)


def _signature() -> inspect.Signature:
    """torch's parameters, whichever its version has, and ours."""
    theirs, ours = (inspect.signature(cls.__init__).parameters for cls in (torch.utils.data.DataLoader, DataLoader))
    return inspect.Signature([*theirs.values(), ours["client"], ours["pool"]])


DataLoader.__init__.__signature__ = _signature()  # type: ignore[attr-defined]


def _best_pool(client: Client) -> Pool:
    try:
        return client.pool("pinned")
    except CudaUnavailable:
        return client.pool("host")
