"""Finds ipcmem's own actors, starts them if need be, and calls them."""

import asyncio
import copy
import functools
import time
import traceback
from typing import Any

import ray
from ray.exceptions import RayActorError, RayError, RayTaskError

from ipcmem.errors import IpcMemError
from ipcmem.settings.address import ENVIRONMENT_VARIABLE

NAMESPACE = "ipcmem"
_ATTEMPTS = 3  # an actor that was killed, or has retired, is started again
_PAUSE_SECONDS = 0.2
_LONGEST_WAIT = 3600.0


class TransferFailed(IpcMemError, RayError):  # type: ignore[misc]
    """A sender, a daemon or a node was lost, or the transfer was called off."""


def this_node() -> str:
    """Empty outside Ray, which asking would start."""
    return ray.get_runtime_context().get_node_id() if ray.is_initialized() else ""


def inherited_variables() -> dict[str, str]:
    """Those that the job, or an actor above this one, has set through its runtime_env."""
    return ray.get_runtime_context().runtime_env.get("env_vars") or {}


def scope() -> str:
    """A job that names a daemon for its workers has actors of its own, which inherit that address."""
    return inherited_variables().get(ENVIRONMENT_VARIABLE, "")


def _plain(error: Any) -> Exception:
    """Ray's wrapper is also of its cause's type, so another actor's death would pass for that of the one we called."""
    cause = error.cause
    return copy.copy(cause) if isinstance(cause, IpcMemError) else TransferFailed(str(error))


_remote = functools.cache(lambda cls: ray.remote(cls))


class Actor:
    """It belongs to no job, as the values in a daemon belong to no client. Its methods do no harm if they run twice."""

    def __init__(self, cls: type, name: str, **options: Any) -> None:
        self._cls, self._name, self._options = cls, name, options
        self._found: tuple[str, Any] | None = None  # a handle does not outlast ray.shutdown(), which changes our id

    def _known(self) -> Any:
        found = self._found
        return found[1] if found and found[0] == ray.get_runtime_context().get_worker_id() else None

    def handle(self) -> Any:
        if (handle := self._known()) is None:
            named = {"name": f"{self._name} {scope()}".strip(), "namespace": NAMESPACE, "get_if_exists": True}
            light = {"lifetime": "detached", "num_cpus": 0, "enable_task_events": False}
            handle = _remote(self._cls).options(**named, **light, **self._options).remote()
            self._found = ray.get_runtime_context().get_worker_id(), handle
        return handle

    def forget(self) -> None:
        self._found = None

    async def ask(self, method: str, *arguments: Any, attempts: int = _ATTEMPTS) -> Any:
        for attempts_left in reversed(range(attempts)):
            handle = self._known() or await asyncio.to_thread(self.handle)
            try:
                return await getattr(handle, method).remote(*arguments)
            except RayTaskError as error:
                raise _plain(error) from None
            except RayActorError:
                self.forget()
                if not attempts_left:
                    raise
            await asyncio.sleep(_PAUSE_SECONDS)


def _get(reply: Any, timeout: float | None) -> Any:
    try:
        return ray.get(reply, timeout=timeout)
    except RayError as error:
        traceback.clear_frames(error.__traceback__)  # Ray's have the error, and that cycle would keep our callers' too
        raise


class Call:
    """As `Actor.ask`, for a caller with no event loop. It is under way at once."""

    def __init__(self, actor: Actor, method: str, *arguments: Any) -> None:
        self._actor, self._method, self._arguments = actor, method, arguments
        self._reply, self._attempts_left = self._send(), _ATTEMPTS - 1

    def _send(self) -> Any:
        return getattr(self._actor.handle(), self._method).remote(*self._arguments)

    def result(self, until: float) -> Any:
        """After TimeoutError it can be asked again."""
        while True:
            left = max(until - time.monotonic(), 0)
            try:
                return _get(self._reply, left if left < _LONGEST_WAIT else None)
            except RayTaskError as error:
                raise _plain(error) from None
            except RayActorError:
                self._actor.forget()
                if not self._attempts_left:
                    raise
            time.sleep(_PAUSE_SECONDS)
            self._reply, self._attempts_left = self._send(), self._attempts_left - 1
