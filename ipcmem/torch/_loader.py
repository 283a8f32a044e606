"""torch's DataLoader, without its two copies: into fresh shared memory, and from there into pinned memory."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch
import torch.utils.data
from torch.utils import _pytree
from torch.utils.data._utils.collate import collate, default_collate_fn_map

from ipcmem import driver
from ipcmem.client import Client, Pool, connect, native
from ipcmem.client.memory.pool import chosen_pool
from ipcmem.client.objects.shared import Handover
from ipcmem.errors import CudaUnavailable
from ipcmem.interop.torch import is_plain_tensor

# Not forever: the batch that the loop waits for could be the one that waits for the others' memory.
_ROOM_SECONDS = 60.0


Sample = TypeVar("Sample", covariant=True)


def _is_plain(obj: Any) -> bool:
    if type(obj) is np.ndarray:
        return not obj.dtype.hasobject
    return type(obj) is torch.Tensor and obj.is_cpu and not obj.requires_grad and is_plain_tensor(obj)


def _has_no_arrays(obj: Any) -> bool:
    """Spares the walk through a list of token ids, and keeps a shape's type."""
    return type(obj) is torch.Size or (type(obj) is list and set(map(type, obj)) <= {int, float, str})


class _Collate:
    def __init__(self, inner: Callable[[Any], Any], pool: Pool) -> None:
        self.inner: Callable[[Any], Any] = inner.inner if isinstance(inner, _Collate) else inner
        self._pool = pool

    def _stack(self, made: set[native.Reference], batch: Any, *, collate_fn_map: Any = None) -> Any:
        first = batch[0]
        alike = all(type(t) is torch.Tensor and t.dtype == first.dtype and not t.requires_grad for t in batch)
        if not (alike and _is_plain(first)):
            return default_collate_fn_map[torch.Tensor](batch, collate_fn_map=collate_fn_map)
        out = self._pool.empty((len(batch), *first.shape), first.dtype, timeout=_ROOM_SECONDS)
        out._reference.is_value = True
        made.add(out._reference)
        return torch.stack(batch, 0, out=out._tensor())

    def __call__(self, samples: Any) -> Any:
        made: set[native.Reference] = set()
        if self.inner is torch.utils.data.default_collate:
            stack = functools.partial(self._stack, made)
            batch = collate(samples, collate_fn_map={**default_collate_fn_map, torch.Tensor: stack})
        else:
            batch = self.inner(samples)
        if torch.utils.data.get_worker_info() is None:
            return self._copy_leaves(batch, made)
        # A loop that is left early never loads its last batches, so their tickets end with the worker.
        return Handover(batch, self._pool, _ROOM_SECONDS, made)

    def _copy_leaves(self, batch: Any, made: set[native.Reference]) -> Any:
        """Without workers a batch is never pickled, so gradients and objects of every kind stay as they are."""
        try:
            leaves, structure = _pytree.tree_flatten(batch, _has_no_arrays)
        except RecursionError:  # it contains itself
            return batch
        places = [place for place, leaf in enumerate(leaves) if _is_plain(leaf)]
        if not places:
            return batch
        copies = Handover([leaves[place] for place in places], self._pool, _ROOM_SECONDS, made).load()
        for place, copy in zip(places, copies, strict=True):
            leaves[place] = copy
        return _pytree.tree_unflatten(leaves, structure)


class _AsSeenByIterators:
    """The loader with our collating. Its own attributes stay as given, since frameworks build new loaders from them."""

    def __init__(self, loader: "DataLoader[Any]") -> None:
        self._loader = loader
        self.collate_fn = _Collate(loader.collate_fn, loader._chosen_pool)
        # torch's pinning thread would have nothing to do. Without workers there is none, and a batch of the
        # user's own class gets to pin itself.
        self.pin_memory = loader.pin_memory and not loader.num_workers and loader._chosen_pool.kind == "pinned"

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)


class DataLoader(torch.utils.data.DataLoader[Sample]):  # type: ignore[misc]
    """Takes torch's arguments. Batches arrive in pinned memory, or without a GPU in host memory.

    `client` defaults to `ipcmem.connect()`, and `pool` names another pinned or host pool to use.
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
            chosen = chosen_pool(client._session, pool) or _best_pool(client)
        if chosen.kind == "device":
            raise ValueError(f"workers never touch CUDA, so they cannot fill the device pool {chosen.name!r}")
        self._chosen_pool = chosen

    @property
    def collate_fn(self) -> Any:
        """As it was given, except to Accelerate.

        That copies the attributes into a loader of its own class, and has no hook for a subclass. The collate
        function is the only thing through which that loader can go on filling a pool.
        """
        given = self.__dict__["collate_fn"]
        asker = sys._getframe(1).f_globals.get("__name__", "")
        return _Collate(given, self._chosen_pool) if asker.startswith("accelerate.") else given

    @collate_fn.setter
    def collate_fn(self, function: Any) -> None:
        self.__dict__["collate_fn"] = function

    def _get_iterator(self) -> Any:
        batches = torch.utils.data.DataLoader._get_iterator(_AsSeenByIterators(self))
        if self.pin_memory and self._chosen_pool.kind == "pinned" and torch.cuda.is_available():
            # Memory is registered only in a process that uses CUDA, so without this the first batch may not be.
            driver.primary_context(torch.cuda.current_device())
        return batches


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
