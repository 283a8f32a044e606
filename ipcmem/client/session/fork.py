"""Makes a forked child a client of its own, which holds the buffers that it inherited."""

import logging
import math
import os
import threading

from ipcmem import driver, forking, protocol
from ipcmem.client import native
from ipcmem.client.link import Link
from ipcmem.client.session import session as sessions
from ipcmem.client.session.session import Session
from ipcmem.errors import CudaUnavailable, IpcMemError, StaleBuffer

log = logging.getLogger("ipcmem")

_SPARE_RECORDS = 2048  # for what other threads take between our hook and the fork itself

# Per forking thread and session: the child's connection, which is its life until it sends a pidfd.
_prepared: dict[int, dict[Session, tuple[Link, native.Heir]]] = {}


def _before() -> None:
    sessions.opening.acquire()
    prepared = _prepared[threading.get_ident()] = {}
    for session in list(native.sessions.values()):
        pages = (session.ref_count + _SPARE_RECORDS) // protocol.PAGE_RECORDS if session.ref_count else 1
        try:
            if not session.dead:
                link = Link(session.link.address, math.inf, protocol.Hello(session.link.welcome.token, pages))
                prepared[session] = link, native.Heir(session, link.welcome.pages)
        except (IpcMemError, OSError) as error:
            if session.ref_count and not session.link.has_ended():
                log.error("the child of this fork must not use the buffers or views that it inherits: %s", error)


def _in_parent() -> None:
    for link, _ in _prepared.pop(threading.get_ident(), {}).values():
        link.close()
    sessions.opening.release()


def _in_child() -> None:
    sessions.opening = threading.RLock()
    prepared = _prepared.pop(threading.get_ident(), {})
    native.enter_child(forking.cuda_lost)
    lost = StaleBuffer("this buffer could not be handed to the forked child: send it through a queue")
    error = CudaUnavailable(driver.USE_SPAWN) if forking.cuda_lost else lost
    for session in list(native.sessions.values()):
        ended = session.link.has_ended()
        session.detach()
        if session in prepared:
            link, heir = prepared[session]
            heir.inherit(error)
            link.announce()
            session.attach(link)
        else:
            # With no daemon, nothing is allocated any more, so the bytes stay as they are without a record.
            native.disinherit(session, error, ended)
            session.dead = True
            del native.sessions[session.identity]


os.register_at_fork(before=_before, after_in_parent=_in_parent, after_in_child=_in_child)
