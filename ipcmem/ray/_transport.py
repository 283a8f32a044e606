"""Ray's tensor transport. A result is a message in its sender's daemon, which any number of receivers read.

Only the sender's own reference keeps the message, so it ends when Ray lets go of the result or the sender dies.
"""

import collections
import contextlib
import copy
import functools
import gc
import math
import os
import threading
import time
from dataclasses import dataclass, field
from typing import Any, NoReturn

import ray
from ray.experimental.rdt.tensor_transport_manager import (
    CommunicatorMetadata,
    FetchRequest,
    TensorTransportManager,
    TensorTransportMetadata,
)

from ipcmem.client.client import session_of_client
from ipcmem.client.memory.base_pool import info_of
from ipcmem.client.memory.pool import memory_limit, message_pool, pool_by_id
from ipcmem.client.objects import crossing
from ipcmem.client.objects.contents import Access, Contents, read_message
from ipcmem.client.objects.parcel import Parcel, write_message
from ipcmem.client.references.reference import Reference, reference_to
from ipcmem.client.session.session import Session
from ipcmem.client.transport.limits import deadline
from ipcmem.errors import DaemonUnavailable, IncompleteBuffer, IpcMemError, StaleBuffer
from ipcmem.ray._actors import Call, TransferFailed, this_node
from ipcmem.ray._agent import agent_of
from ipcmem.ray._places import MEMORY_SECONDS, Location, Site, visible_gpus
from ipcmem.system import driver

_ABORT_SECONDS = 0.1  # between looks at whether Ray has called the transfer off
_COLLECT_SECONDS = 1.0
_LOSSES = StaleBuffer, IncompleteBuffer, DaemonUnavailable


@dataclass
class Result(TensorTransportMetadata):  # type: ignore[misc]
    location: Location | None = None  # None if it has no tensors
    gpus: list[str | None] = field(default_factory=list)  # of each block
    error: Exception | None = None


@dataclass
class Transfer(CommunicatorMetadata):  # type: ignore[misc]
    token: bytes = b""  # a result can go to one actor twice, and an abort means one of those


def _shapes_and_dtypes(tensors: list[Any]) -> list[tuple[Any, Any]]:
    """Equal ones are one object, since Ray pickles this list three times."""
    known: dict[tuple[Any, Any], tuple[Any, Any]] = {}
    return [known.setdefault(pair := (tensor.shape, tensor.dtype), pair) for tensor in tensors]


def _wrap(session: Session, tensors: list[Any]) -> tuple[Reference, list[str | None]]:
    with memory_limit(MEMORY_SECONDS):
        parcel = Parcel(session, tensors)
        parcel.plan(None)
        parcel.place(deadline(MEMORY_SECONDS))
        message = write_message(message_pool(session), parcel, MEMORY_SECONDS)
    pools = [reference.place[0] for reference in parcel.references]
    gpus = {pool: info_of(pool_by_id(session, pool)).device for pool in set(pools)}
    return message, [gpus[pool] for pool in pools]


class Fetch(FetchRequest):  # type: ignore[misc]
    """From the sender's message where that can be. Otherwise this node's agent makes one copy for its receivers."""

    def __init__(self, result: Result, targets: list[Any] | None = None, obj_id: str = "") -> None:
        super().__init__(obj_id, [])
        if result.error is not None:
            raise copy.copy(result.error)
        self._location, self._targets, self._call = result.location, targets, None
        if result.location is None:
            return
        self._session = session = session_of_client()
        gpus = visible_gpus() if any(result.gpus) else []
        if result.location.site.identity == session.identity and set(result.gpus) <= {None, *gpus}:
            return
        if not (node := this_node()) or not result.location.site.node:
            raise TransferFailed("the tensors are in another daemon or on a GPU that this process does not see")
        on_gpu = f"cuda:{gpus[driver.current_device()]}" if gpus else "host"
        pools = tuple(on_gpu if gpu else "host" for gpu in result.gpus)
        self._request = functools.partial(
            Call, agent_of(node), "receive", result.location, Site.of(node, session), pools
        )
        self._call = self._request()

    def _contents(self, location: Location, until: float) -> Contents:
        if self._call is None:
            return read_message(crossing.hold(self._session, location.message))
        name = self._call.result(until)
        if message := reference_to(self._session, *name):
            return read_message(message)
        self._call = self._request()  # the agent has died with its copy, or it will say that the result has
        return read_message(crossing.hold(self._session, self._call.result(until)))

    def _load(self, location: Location, until: float) -> list[Any]:
        contents = self._contents(location, until)
        if not all(reference.wait(until) for reference in contents.references):
            raise TimeoutError("the sender's GPU work has not finished")
        tensors: list[Any] = contents.load(Access.OWN if self._targets is None else Access.READ)
        if self._targets is None:
            return tensors
        for target, tensor in zip(self._targets, tensors, strict=True):
            target.detach().copy_(tensor.detach())
        return self._targets

    def wait(self, until: float) -> list[Any]:
        """After TimeoutError it can be asked again. No error keeps a block, although Ray may keep the error."""
        try:
            return [] if self._location is None else self._load(self._location, until)
        except _LOSSES as loss:
            error: Exception = TransferFailed(f"the tensors cannot be received: {loss}")
        except (IpcMemError, TimeoutError) as other:
            error = copy.copy(other)
        try:
            raise error
        finally:
            del error


class _Missing(list[Any]):
    """The tensors of a transfer that has failed. Taking one raises.

    If the transfer itself raised, Ray would keep the tensors of the task's other arguments until the actor ends.
    """

    def __init__(self, count: int, why: str) -> None:
        super().__init__(TransferFailed(why) for _ in range(count))

    def __getitem__(self, index: Any) -> NoReturn:
        collection = threading.Timer(_COLLECT_SECONDS, gc.collect)  # Ray ties this error and those tensors in a cycle
        collection.daemon = True
        collection.start()
        raise super().__getitem__(index)


class _PassedBack(list[Any]):
    """The tensors that Ray keeps of a result. It would hand those very ones to their own process, as they are by then.

    It takes each by its index once, and otherwise only iterates.
    """

    def __init__(self, tensors: list[Any], result: Result) -> None:
        super().__init__(tensors)
        self._result, self._reader = result, threading.local()

    def __getitem__(self, index: Any) -> Any:
        left = vars(self._reader).setdefault("left", {})
        if index not in left:
            left.update(enumerate(Fetch(self._result).wait(math.inf)))
        return left.pop(index)


def _pass_back_as_values(obj_id: str, result: Result) -> None:
    if ray.is_initialized():
        store = ray._private.worker.global_worker.rdt_manager.rdt_store
        for kept in store._rdt_store.get(obj_id, ()):
            kept.data = _PassedBack(kept.data, result)


class Transport(TensorTransportManager):  # type: ignore[misc]
    def __init__(self) -> None:
        self._sent: dict[str, tuple[Reference, Result]] = {}
        self._aborted = collections.deque[bytes](maxlen=1024)

    def tensor_transport_backend(self) -> str:
        return "IPCMEM"

    @staticmethod
    def is_one_sided() -> bool:
        return True

    @staticmethod
    def can_abort_transport() -> bool:
        """Otherwise Ray would kill the sender when a receiver dies."""
        return True

    def actor_has_tensor_transport(self, actor: Any) -> bool:
        return True

    def extract_tensor_transport_metadata(self, obj_id: str, rdt_object: list[Any]) -> Result:
        """An error goes to the receivers. Ray would never let go of the tensors of a result that has no metadata."""
        if obj_id in self._sent:  # the task ran again, and Ray has kept its first result
            return self._sent[obj_id][1]
        result = Result(tensor_meta=[((), None)] * len(rdt_object), tensor_device="cpu")
        if not rdt_object:
            return result
        try:
            session = session_of_client()
            meta = _shapes_and_dtypes(rdt_object)
            message, result.gpus = _wrap(session, rdt_object)
        except Exception as error:
            kind = type(error) if isinstance(error, IpcMemError) else TransferFailed
            result.error = kind(f"the sender could not share its tensors: {error}")
            return result
        result.tensor_meta, result.tensor_device = meta, "cuda" if any(result.gpus) else "cpu"
        result.location = Location(Site.of(this_node(), session), message.name)
        self._sent[obj_id] = message, result
        _pass_back_as_values(obj_id, result)
        return result

    def garbage_collect(self, obj_id: str, tensor_transport_meta: Result, tensors: list[Any]) -> None:
        self._sent.pop(obj_id, None)

    def get_communicator_metadata(self, src_actor: Any, dst_actor: Any, backend: str | None = None) -> Transfer:
        return Transfer(os.urandom(8))

    def send_multiple_tensors(
        self, tensors: list[Any], tensor_transport_metadata: Result, communicator_metadata: Transfer
    ) -> None:
        """The sender has no part in a transfer."""

    def recv_multiple_tensors(
        self,
        obj_id: str,
        tensor_transport_metadata: Result,
        communicator_metadata: Transfer,
        target_buffers: list[Any] | None = None,
    ) -> list[Any]:
        try:
            fetch = Fetch(tensor_transport_metadata, target_buffers)
            while communicator_metadata.token not in self._aborted:
                with contextlib.suppress(TimeoutError):
                    return fetch.wait(time.monotonic() + _ABORT_SECONDS)
            why = "Ray called the transfer off: if it is only slow, raise RAY_rdt_fetch_fail_timeout_milliseconds"
        except Exception as error:
            why = str(error)
        return _Missing(len(tensor_transport_metadata.tensor_meta), why)

    def abort_transport(self, obj_id: str, communicator_metadata: Transfer) -> None:
        self._aborted.append(communicator_metadata.token)

    # `ray.get` takes these two steps, so that it can start several transfers and keep to its timeout.

    def fetch_multiple_tensors(
        self,
        obj_id: str,
        tensor_transport_metadata: Result,
        communicator_metadata: Transfer,
        target_buffers: list[Any] | None = None,
    ) -> Fetch:
        return Fetch(tensor_transport_metadata, target_buffers, obj_id)

    def wait_fetch_complete(self, fetch_request: Fetch, timeout: float = -1) -> list[Any]:
        return fetch_request.wait(deadline(None if timeout < 0 else timeout))
