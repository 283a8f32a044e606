"""What a worker process runs."""

import contextlib
import logging
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

from ipcmem.client.calls.serving import Server
from ipcmem.client.channels.inbox import Inbox
from ipcmem.client.references.reference import reference_to
from ipcmem.client.session.session import Session
from ipcmem.errors import DaemonUnavailable
from ipcmem.executors.dialect import Dialect

# What it tells its parent, besides why its initializer failed.
READY, DONE = b"ready", b"done"
_LONGEST_REPORT = 4000  # so that it is written at once


@dataclass(frozen=True)
class Orders:
    initializer: Callable[..., object] | None
    initargs: tuple[Any, ...]
    most_tasks: int | None
    dialect: Dialect  # of the results


def _run_task(task: tuple[Callable[..., object], tuple[Any, ...], dict[str, Any]]) -> object:
    return task[0](*task[1], **task[2])


def work(session: Session, service: tuple[int, int], orders: Orders, parent: Connection) -> None:
    """The service comes by its name, since the ticket of a worker that never starts would keep it."""
    try:
        if orders.initializer is not None:
            orders.initializer(*orders.initargs)
    except BaseException:
        logging.getLogger("concurrent.futures").critical("Exception in initializer:", exc_info=True)
        return _tell(parent, traceback.format_exc().encode(errors="replace")[-_LONGEST_REPORT:])
    _tell(parent, READY)
    with contextlib.suppress(DaemonUnavailable, KeyboardInterrupt):  # the parent has had the same
        if reference := reference_to(session, *service):
            Server(Inbox(reference, "the executor"), _run_task, dialect=orders.dialect).run(orders.most_tasks or -1)
        _tell(parent, DONE)


def _tell(parent: Connection, report: bytes) -> None:
    with contextlib.suppress(OSError):  # it has died, or a task has closed every descriptor
        parent.send_bytes(report)
