"""Finds ipcmem's own actors, starts them if need be, and calls them."""

import asyncio
import copy
import functools
import time
import traceback
from collections.abc import Callable
from typing import Any, TypeAlias

import ray
from ray.exceptions import RayActorError, RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ipcmem.address import ENVIRONMENT_VARIABLE
from ipcmem.errors import IpcMemError

NAMESPACE = "ipcmem"
_ATTEMPTS = 3  # an actor that was killed, or has retired, is started again
_PAUSE_SECONDS = 0.2
_LONGEST_WAIT = 3600.0

Finder: TypeAlias = Callable[[], Any]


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


_remote = functools.cache(lambda cls: ray.remote(cls))


def find(cls: type, name: str, *, node: str | None = None, **options: Any) -> Any:
    """The actors belong to no job, as the values in a daemon belong to no client."""
    strategy = "DEFAULT" if node is None else NodeAffinitySchedulingStrategy(node, soft=False)
    options |= {"name": f"{name} {scope()}".strip(), "namespace": NAMESPACE, "get_if_exists": True}
    options |= {"lifetime": "detached", "num_cpus": 0, "scheduling_strategy": strategy, "enable_task_events": False}
    return _remote(cls).options(**options).remote()


def _plain(error: Any) -> Exception:
    """Ray's wrapper is also of its cause's type, so another actor's death would pass for that of the one we called."""
    cause = error.cause
    return copy.copy(cause) if isinstance(cause, IpcMemError) else TransferFailed(str(error))


async def ask(finder: Finder, method: str, *arguments: Any) -> Any:
    """Every method that is called like this does no harm if it runs twice."""
    for attempts_left in reversed(range(_ATTEMPTS)):
        actor = await asyncio.to_thread(finder)
        try:
            return await getattr(actor, method).remote(*arguments)
        except RayTaskError as error:
            raise _plain(error) from None
        except RayActorError:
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
    """As `ask`, for a caller with no event loop. It is under way at once."""

    def __init__(self, finder: Finder, method: str, *arguments: Any) -> None:
        self._send: Callable[[], Any] = lambda: getattr(finder(), method).remote(*arguments)
        self._reply, self._attempts_left = self._send(), _ATTEMPTS - 1

    def result(self, until: float) -> Any:
        """After TimeoutError it can be asked again."""
        while True:
            left = max(until - time.monotonic(), 0)
            try:
                return _get(self._reply, left if left < _LONGEST_WAIT else None)
            except RayTaskError as error:
                raise _plain(error) from None
            except RayActorError:
                if not self._attempts_left:
                    raise
            time.sleep(_PAUSE_SECONDS)
            self._reply, self._attempts_left = self._send(), self._attempts_left - 1
