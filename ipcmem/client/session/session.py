"""One process's standing with one daemon, and how a process finds the right one."""

import contextlib
import contextvars
import copy
import logging
import os
import select
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from ipcmem import protocol
from ipcmem.client.fences.fences import Fences
from ipcmem.client.references.base_session import BaseSession, sessions
from ipcmem.client.references.reference import Reference, reference_to
from ipcmem.client.session.segments import SegmentMapping, Segments
from ipcmem.client.transport.dialing import NoDaemon
from ipcmem.client.transport.link import Link
from ipcmem.errors import AccessDenied, DaemonUnavailable, IpcMemError, ProtocolError, StaleBuffer
from ipcmem.settings.address import Address
from ipcmem.system import descriptors

log = logging.getLogger("ipcmem")

Made = tuple[Reference, protocol.ChannelSettings]

_FIND_SECONDS = 30.0
_TICK_MILLISECONDS = 5
_QUIET_TICKS = 40  # before the background thread sleeps until it is roused

STAYS = "a queue, topic, service, cache, pool, store or client belongs to one daemon, and cannot go to another"
_is_leaving = contextvars.ContextVar("is_leaving", default=False)


@contextlib.contextmanager
def pickling_for_another_daemon() -> Iterator[None]:
    token = _is_leaving.set(True)
    try:
        yield
    finally:
        _is_leaving.reset(token)


def require_own_daemon() -> None:
    """For the pickle of something that cannot go to another."""
    if _is_leaving.get():
        raise TypeError(STAYS)


class Session(BaseSession):
    def __init__(self, link: Link) -> None:
        super().__init__(link.ledger_fd, link.welcome.identity, os.fsencode(link.address.path))
        self.add_pages(link.welcome.pages)
        self.pools: dict[int | str, Any] = {}  # by id, and the built-in ones by name too
        self.attach(link)

    def attach(self, link: Link) -> None:
        """Sets up all that a forked child cannot take over from its parent."""
        self.link, self.taker = link, link.welcome.number + 1
        self.fences = Fences(self, link)
        self.segments = Segments(self, link, self.fences)
        self.doorbell = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        try:
            self.dead, self.failure = False, None
            threading.Thread(target=self._attend, name="ipcmem", daemon=True).start()
        except BaseException as error:
            self._give_up(error)
            raise

    def detach(self) -> None:
        doorbell, self.doorbell, self.dozing = self.doorbell, -1, False
        _close(self.link, doorbell)

    def leave_parent(self) -> None:
        while self.parents:
            _close(*self.parents.pop())

    def __reduce__(self) -> Any:
        require_own_daemon()
        return find, (self.identity, os.fsencode(self.link.address.path), DaemonUnavailable)

    def look_up(self, space: protocol.Space, name: str) -> tuple[Reference, protocol.Named] | None:
        """What the daemon knows by that name."""
        while named := self.link.call(protocol.LookUp(space, name)):
            if reference := reference_to(self, named.block, named.generation):
                return reference, named
        return None  # and if it was replaced between the reply and our reference, we asked again

    def find_or_make(self, space: protocol.Space, name: str | None, make: Callable[[], Made]) -> Made:
        """Of several processes that make the same name at once, one wins and the others attach."""
        if name is None:
            return make()
        while (found := self.look_up(space, name)) is None:
            reference, settings = make()
            self.link.call(protocol.Bind(space, name, *reference.name, settings))
        return found[0], found[1].settings

    # The hooks of `BaseSession`

    def more_pages(self) -> None:
        count = min(max(self.record_count // protocol.PAGE_RECORDS // 2, 1), 256)
        self.add_pages(self.link.call(protocol.GrantPages(count)))

    def map_segment(self, segment: int, readonly: bool) -> SegmentMapping:
        return self.segments.map(segment, readonly)

    def pin(self, mapping: SegmentMapping) -> None:
        self.segments.pin(mapping)

    def choose_fences(self, references: list[Reference], is_wide: bool) -> tuple[int, ...]:
        return self.fences.for_send(references, is_wide)

    # The background thread

    def _give_up(self, error: BaseException) -> None:
        """Without that thread, a wait would miss the daemon's death, and dropped buffers would stay."""
        self.failure = f"ipcmem's background thread failed, so this process cannot use its daemon: {error!r}"
        self.dead, self.dozing = True, False
        log.error("%s", self.failure, exc_info=error)

    def _attend(self) -> None:
        try:
            self._serve_notices()
        except (DaemonUnavailable, ProtocolError):
            self.dead, self.dozing = True, False
        except BaseException as error:
            self._give_up(error)
        # The buffers in hand stay valid. Each segment goes when its last one does.
        while self.ref_count or self.draining or self.mappings:
            self.fences.tender.tend()
            self.segments.unmap_unused()
            if self.ref_count or self.draining:
                time.sleep(0.01 if self.draining else 0.25)
        self.segments.close_files()
        sessions.pop(self.identity, None)
        self.detach()

    def _serve_notices(self) -> None:
        poller = select.poll()
        poller.register(self.link.connection, select.POLLIN)
        poller.register(self.doorbell, select.POLLIN)
        quiet = _QUIET_TICKS
        while True:
            self.dozing = quiet >= _QUIET_TICKS  # before looking for work, so that none slips in between
            if self.fences.tender.tend() | self.segments.tend():
                self.dozing, quiet = False, 0
            quiet += 1
            for fd, _ in poller.poll(None if quiet > _QUIET_TICKS else _TICK_MILLISECONDS):
                if fd == self.doorbell:
                    os.eventfd_read(fd)
                    quiet = 0
                elif isinstance(notice := self.link.notice(), protocol.Unmap):
                    self.segments.unmap(notice.segment)


def _close(link: Link, doorbell: int) -> None:
    with contextlib.suppress(OSError):  # the program may have closed every descriptor
        if doorbell >= 0:
            os.close(doorbell)
        link.close()


opening = threading.RLock()  # also held across a fork


def open_session(address: Address, until: float) -> Session:
    """The session with whichever daemon is at the address now."""
    for session in list(sessions.values()):
        if session.link.address == address and not session.link.has_ended():
            return session  # type: ignore[no-any-return]
    descriptors.fill_standard()
    link = Link(address, until, protocol.Hello(pages=1))
    with contextlib.ExitStack() as undo:
        undo.callback(link.close)
        if link.welcome.identity not in sessions:
            link.announce()
            while not isinstance(link.notice(until), protocol.Adopted):
                pass
        with opening:
            if link.welcome.identity not in sessions:
                sessions[link.welcome.identity] = Session(link)
                undo.pop_all()
            return sessions[link.welcome.identity]  # type: ignore[no-any-return]


def find(identity: bytes, path: bytes, missing: type[IpcMemError] = StaleBuffer) -> Session:
    """The session with the daemon that made a pickle. A container may see its socket under another path."""
    if identity in sessions:
        return sessions[identity]  # type: ignore[no-any-return]
    refusal: IpcMemError | None = None
    trouble = ""
    places: list[Callable[[], Address | None]]
    places = [lambda: Address(os.fsdecode(path)), lambda: Address.given(None), Address.per_user]
    for place in places:
        try:
            address = place()
            if address is None:
                continue
            # Ask first, so as not to become a client of every daemon on the way.
            with contextlib.closing(Link(address, time.monotonic() + _FIND_SECONDS, protocol.Hello())) as link:
                if link.welcome.identity != identity:
                    continue
            session = open_session(address, time.monotonic() + _FIND_SECONDS)
            if session.identity == identity:
                return session
        except (AccessDenied, ProtocolError) as error:
            refusal = refusal or copy.copy(error)  # a traceback would tie this frame and its callers' in a cycle
        except (NoDaemon, ValueError):
            continue
        except DaemonUnavailable as error:
            trouble = trouble or f" ({error})"
    raise copy.copy(refusal) or missing(
        f"the daemon that made this pickle is not at ipc://{os.fsdecode(path)}{trouble}: it has stopped, "
        "or this process sees it under another path and must connect() there first. A pickle has a ticket and not "
        "the bytes, so one that was saved to a file does not outlast its daemon: save buffer.copy_to_host() instead"
    )
