"""How long a client lives: until its pidfd fires, or its process has become another program."""

import asyncio
import contextlib
import os
from collections.abc import Callable, Iterator

from ipcmem.errors import ProtocolError
from ipcmem.server import log
from ipcmem.server.clients.members import Members
from ipcmem.server.pacing import Chores, in_background
from ipcmem.server.state.descriptor_store import DescriptorStore
from ipcmem.server.state.saved import Member

_FIRST_PAUSE_SECONDS = 0.05  # after a death, the pidfd has mostly fired by then
_LONGEST_PAUSE_SECONDS = 5.0


def _pid_of(pidfd: int) -> int | None:
    """The process's pid in the daemon's namespace, if it has one there."""
    with open(f"/proc/self/fdinfo/{pidfd}") as info:
        for line in info:
            if line.startswith("Pid:"):
                return max(int(line.split()[1]), 0) or None
    raise ProtocolError("that descriptor is not a pidfd")


def _has_let_go(pid: int, ledger_inode: int) -> bool:
    """False if we cannot tell."""
    try:
        with open(f"/proc/{pid}/maps", "rb") as maps:
            lines = maps.readlines()
    except OSError:
        return False
    inodes = {int(line.split()[4]) for line in lines if b"/memfd:" in line}  # other file systems reuse the number
    return bool(lines) and ledger_inode not in inodes


def _stored_name(member: Member) -> str:
    return f"p{member.number:x}"


class Liveness:
    """`bury` gives the steps of a client's burial."""

    def __init__(
        self,
        members: Members,
        store: DescriptorStore,
        ledger_fd: int,
        burials: Chores,
        bury: Callable[[Member], Iterator[None]],
    ) -> None:
        self._members, self._store, self._burials, self._bury = members, store, burials, bury
        self._ledger_inode = os.fstat(ledger_fd).st_ino
        self._pidfds: dict[Member, int] = {}
        self._loop = asyncio.get_running_loop()

    def expect(self, member: Member) -> None:
        """A forked child has its buffers before it sends its pidfd, so that must not be refused."""
        self._store.make_room(_stored_name(member))

    def begin(self, member: Member, name: str, pidfd: int) -> None:
        """Takes the descriptor, unless it raises."""
        pid = _pid_of(pidfd)
        with contextlib.suppress(OSError):  # a server that takes over says what that costs
            self._store.keep(_stored_name(member), pidfd, is_own=True)
        member.pid, member.has_process = pid, True
        self._members.rename(member, name)
        self._watch(member, pidfd)
        log.debug("%s connected", member)

    def take_over(self, member: Member) -> None:
        if _stored_name(member) in self._store.left:
            self._watch(member, self._store.take(_stored_name(member)))
        else:  # systemd takes all pidfds for copies of one where it can neither call kcmp nor tell their inodes apart
            log.error("the descriptor store has lost the pidfd of %s, so its buffers will outlast it", member)

    def _watch(self, member: Member, pidfd: int) -> None:
        self._pidfds[member] = pidfd
        self._loop.add_reader(pidfd, self._end, member)

    def _end(self, member: Member) -> None:
        if (pidfd := self._pidfds.pop(member, None)) is not None:
            self._loop.remove_reader(pidfd)
            os.close(pidfd)
        self._burials.add(self._burial(member))

    def _burial(self, member: Member) -> Iterator[None]:
        if member.died is None:
            yield from self._bury(member)
            self._store.drop(_stored_name(member))
            member.hang_up()

    def note_hang_up(self, member: Member) -> None:
        """A killed client's socket closes while its kernels still write; only its pidfd means they have stopped."""
        if member.has_process:
            in_background(self._watch_for_exec(member))
        else:
            self._end(member)

    async def _watch_for_exec(self, member: Member) -> None:
        """A pidfd stays silent through exec. With no GPU work to outlast it, losing the ledger is as good.

        Programs close their descriptors before they call exec, so one look is not enough.
        """
        await asyncio.sleep(pause := _FIRST_PAUSE_SECONDS)
        while member in self._pidfds and member.pid is not None and not member.counters:
            if await asyncio.to_thread(_has_let_go, member.pid, self._ledger_inode):
                return self._end(member)
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
