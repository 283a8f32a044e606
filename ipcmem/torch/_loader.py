"""torch's DataLoader, without its two copies: into fresh shared memory, and from there into pinned memory."""

from collections.abc import Callable
from typing import Any

import torch
import torch.utils.data
from torch.utils.data._utils.collate import collate, default_collate_fn_map

from ipcmem import driver
from ipcmem.client import Client, Pool, connect
from ipcmem.client.memory.pool import chosen_pool
from ipcmem.client.objects.shared import Shared
from ipcmem.errors import CudaUnavailable
from ipcmem.interop.torch import is_plain_tensor

# Not forever: the batch that the loop waits for could be the one that waits for the others' memory.
_ROOM_SECONDS = 60.0


class _Collate:
    def __init__(self, inner: Callable[[Any], Any], pool: Pool) -> None:
        self.inner, self._pool = inner, pool

    def _stack(self, batch: Any, *, collate_fn_map: Any = None) -> Any:
        first = batch[0]
        alike = all(type(t) is torch.Tensor and t.dtype == first.dtype and not t.requires_grad for t in batch)
        if not (alike and first.is_cpu and is_plain_tensor(first)):
            return default_collate_fn_map[torch.Tensor](batch, collate_fn_map=collate_fn_map)
        out = self._pool.empty((len(batch), *first.shape), first.dtype, timeout=_ROOM_SECONDS).torch()
        return torch.stack(batch, 0, out=out)

    def __call__(self, samples: Any) -> Any:
        if self.inner is torch.utils.data.default_collate:
            batch = collate(samples, collate_fn_map={**default_collate_fn_map, torch.Tensor: self._stack})
        else:
            batch = self.inner(samples)
        shared = Shared(self._pool._session, batch, self._pool, _ROOM_SECONDS, from_worker=True)
        if torch.utils.data.get_worker_info() is None:
            return shared.load()
        # A loop that is left early never loads its last batches, so their tickets end with the worker.
        return shared


class DataLoader(torch.utils.data.DataLoader):  # type: ignore[misc]
    """Takes torch's arguments. Batches arrive in pinned memory, or without a GPU in host memory.

    `client` defaults to `ipcmem.connect()`, and `pool` names another pinned or host pool to use.
    """

    def __init__(
        self, *arguments: Any, client: Client | None = None, pool: Pool | str | None = None, **options: Any
    ) -> None:
        super().__init__(*arguments, **options)
        if client is None and isinstance(pool, Pool):
            chosen = pool
        else:
            client = client or connect()
            chosen = chosen_pool(client._session, pool) or _best_pool(client)
        if chosen.kind == "device":
            raise ValueError(f"workers never touch CUDA, so they cannot fill the device pool {chosen.name!r}")
        self._pin_early = self.pin_memory and chosen.kind == "pinned"  # type: ignore[has-type]
        self.pin_memory = False  # torch's thread for that would have nothing to do
        inner = self.collate_fn  # type: ignore[has-type]
        self.collate_fn = _Collate(inner.inner if isinstance(inner, _Collate) else inner, chosen)

    def __iter__(self) -> Any:
        batches = super().__iter__()
        if self._pin_early and torch.cuda.is_available():
            # Memory is registered only in a process that uses CUDA, so without this the first batch may not be.
            driver.primary_context(torch.cuda.current_device())
        return batches


def _best_pool(client: Client) -> Pool:
    try:
        return client.pool("pinned")
    except CudaUnavailable:
        return client.pool("host")
