"""Makes a forked child a client of its own, which holds the buffers that it inherited.

Any of these hooks can fail or be interrupted, and the fork goes on regardless. So what keeps the child from another
buffer's bytes is the native `enter_child`, which trusts only what has been completed.
"""

import functools
import logging
import os
import threading
import time
from dataclasses import dataclass, field
from multiprocessing import util

from ipcmem import protocol
from ipcmem.client.references.base_session import sessions
from ipcmem.client.session.heirs import UNATTACHED, Heir, enter_child, inherited_sessions
from ipcmem.client.session.session import Session, opening
from ipcmem.client.transport.link import Link, process_name
from ipcmem.errors import IpcMemError
from ipcmem.system.forking import last_fork

log = logging.getLogger("ipcmem")

_ANSWER_SECONDS = 5.0
_LAST_TRY_SECONDS = 1.0  # at least, since the time may have gone on this process's own finalizers and not the daemon
_SPARE_RECORDS = 4096  # for what other threads take between our hook and the fork itself


@dataclass
class _Preparation:
    after: int  # this thread's previous fork
    until: float
    links: dict[Session, Link] = field(default_factory=dict)  # the child's, which are its life until it sends a pidfd
    heirs: list[Heir] = field(default_factory=list)


_prepared: dict[int, _Preparation] = {}  # by forking thread


def _child_link(session: Session, until: float) -> Link:
    """With enough records, although other threads take more while the daemon answers."""
    spare = _SPARE_RECORDS if session.ref_count else protocol.PAGE_RECORDS
    while True:
        pages = -(-(session.ref_count + spare) // protocol.PAGE_RECORDS)
        link = session.link.sibling(until, protocol.Hello(session.link.welcome.token, pages))
        if session.ref_count + spare // 2 <= pages * protocol.PAGE_RECORDS:
            return link
        link.close()
        spare *= 4


def _prepare(preparation: _Preparation, session: Session, is_last_try: bool) -> None:
    until = max(preparation.until, time.monotonic() + _LAST_TRY_SECONDS * is_last_try)
    try:
        if not session.link.is_hung_up():
            link = preparation.links[session] = _child_link(session, until)
            preparation.heirs.append(Heir(session, link))
            return
    except (IpcMemError, OSError, MemoryError) as error:
        if not session.link.is_hung_up(within=0.1):
            if session.ref_count and is_last_try:
                log.error("this fork's child loses its inherited buffers, and crashes if it uses a view: %s", error)
            return
    session.orphaned = True


def _before(is_last_try: bool) -> None:
    preparation = _prepared.get(threading.get_ident())
    if preparation is None or preparation.after != last_fork():
        _in_parent()
        preparation = _Preparation(last_fork(), time.monotonic() + _ANSWER_SECONDS)
        _prepared[threading.get_ident()] = preparation
    for session in list(sessions.values()):
        if not session.orphaned and session not in [heir.session for heir in preparation.heirs]:
            if unfinished := preparation.links.pop(session, None):
                unfinished.close()
            _prepare(preparation, session, is_last_try)


def _in_parent() -> None:
    if preparation := _prepared.get(threading.get_ident()):
        for session, link in preparation.links.items():
            if link is not session.link:  # as it is in the child
                link.close()
        del _prepared[threading.get_ident()]


def _in_child() -> None:
    for session in inherited_sessions():
        session.leave_parent()
        if session.identity in sessions and session.failure == UNATTACHED:
            session.link.announce()
            session.attach(session.link)
    _in_parent()


def _tell_name(_: object) -> None:
    """A forked multiprocessing.Process gets its name only after the hooks have run."""
    for session in list(sessions.values()):
        session.link.tell(protocol.Renamed(process_name()))


util.register_after_fork(_tell_name, _tell_name)
os.register_at_fork(after_in_child=enter_child)
# An exception ends a hook, and Python carries on with the next. So each is there twice, and the second finishes what
# the first began. Those that come before the fork run in reverse order.
for _is_last_try in (True, False):
    _hook = functools.partial(_before, _is_last_try)
    os.register_at_fork(before=_hook, after_in_parent=_in_parent, after_in_child=_in_child)
# These are native too, so the lock cannot be left taken.
_reset = opening._at_fork_reinit  # type: ignore[attr-defined]
os.register_at_fork(before=opening.acquire, after_in_parent=opening.release, after_in_child=_reset)
