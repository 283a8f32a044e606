"""All that a server needs, besides the ledger and the stored descriptors, to take over from another.

A new field or table needs a default. Any other change needs a new `protocol.FORMAT`.
"""

import secrets
from collections.abc import Callable, Sequence
from typing import get_args

from msgspec import Raw, Struct, field
from msgspec.structs import replace

from ipcmem.protocol import Named, PoolInfo, Space
from ipcmem.server.allocator.history import History
from ipcmem.server.config import Options
from ipcmem.server.state.journal import Journal, Table


class Directory(Struct):
    """Of the sockets, as it was at the start."""

    mode: int
    owner: int
    is_ours: bool  # we made it


class Daemon(Struct):
    options: Options
    started: float  # on the monotonic clock, as are all times here
    directory: Directory
    ledger_bytes: int
    identity: bytes = field(default_factory=lambda: secrets.token_bytes(16))
    restarts: int = 0
    wants_reload: bool = False  # the last server left on purpose
    is_stopping: bool = False


class Member(Struct, eq=False, dict=True):
    """A client, living or dead."""

    uid: int
    number: int
    version: int  # of the messages that it speaks, which a restart checks
    token: bytes = field(default_factory=lambda: secrets.token_bytes(16))
    pid: int | None = None  # as the daemon sees it; None from a PID namespace that it cannot see into
    name: str = ""
    has_process: bool = False  # its life is a pidfd's and not a socket's
    died: float | None = None
    pages: list[int] = []
    counters: list[int] = []
    mapped: set[int] = set()
    kernels_may_outlive: bool = False

    def __post_init__(self) -> None:
        """These are not saved."""
        self.calls = 0  # in progress
        self.tell_to_unmap: Callable[[int], None] = lambda segment: None
        self.hang_up: Callable[[], None] = lambda: None

    def __str__(self) -> str:
        return f"{'a process' if self.pid is None else f'pid {self.pid}'} ({self.name or 'unnamed'})"


class SavedSegment(Struct):
    """Its blocks are in the ledger."""

    pool: int
    size: int
    tier: int | None
    descriptor: bytes
    can_punch: bool
    is_registered: bool = False  # with CUDA, by some client, which would keep the pages of a hole
    holes: list[tuple[int, int]] = []
    withheld: list[tuple[int, int]] = []  # a dead client's kernels may still touch these


class DeadLetter(Struct):
    """An item on its way to a dead-letter queue. Each is a block and its generation."""

    message: tuple[int, int]
    queue: tuple[int, int]


class SavedReply(Struct, array_like=True):
    serial: int
    value: Raw


Versions = list[tuple[Named, list[int]]]  # of a stored value, each with its fences


class Saved:
    def __init__(self, contents: Sequence[bytes] = ()) -> None:
        self.journal = journal = Journal(contents)
        self._daemon = journal.table("daemon", int, Daemon)
        self.counts = journal.table("counts", str, int)
        self.members = journal.table("members", bytes, Member)
        self.replies = journal.table("replies", int, SavedReply)
        self.pools = journal.table("pools", int, PoolInfo)
        self.fixed_pools = journal.table("fixed pools", int, bool)
        self.histories = journal.table("demands", int, History)
        self.segments = journal.table("segments", int, SavedSegment)
        spaces: tuple[Space, ...] = get_args(Space)
        self.names: dict[Space, Table[str, Named]] = {space: journal.table(space, str, Named) for space in spaces}
        self.unsettled = journal.table("unsettled", str, Versions)
        self.dead_letters = journal.table("letters", str, DeadLetter)

    @property
    def is_empty(self) -> bool:
        return not self._daemon

    @property
    def daemon(self) -> Daemon:
        return self._daemon[0]

    @daemon.setter
    def daemon(self, daemon: Daemon) -> None:
        self._daemon[0] = daemon

    def amend(self, **changes: object) -> None:
        self.daemon = replace(self.daemon, **changes)
