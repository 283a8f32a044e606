"""The messages between a client and the daemon.

Every message is the version's prefix followed by MessagePack. Requests and replies go over ZeroMQ. The
descriptor socket carries the greeting, notices about segments, and the descriptors that a reply granted.
"""

import functools
import operator
import zlib
from typing import Annotated, Any, Generic, Literal, TypeAlias, TypeVar
from uuid import UUID

import msgspec
from msgspec import Meta, Struct

from ipcmem import errors

VERSION = 11  # of the messages
FORMAT = 1  # of the ledger, the payloads and the journal, which two releases must share for one to take over
RESTART_VERSION = 0  # that of `Restart` and its answers in every release, since a new one asks an old one
LANES = 1 << 16
MAX_MESSAGE_BYTES = 16 * 1024
PAGE_RECORDS = 512
COUNTER_BYTES = 64
MESSAGE_POOL = "(messages)"  # the daemon's own pool, for messages and channels
CACHE_POOL = "(caches)"  # and that for caches, whose blocks have pages only where they have been filled
OWN_POOLS = MESSAGE_POOL, CACHE_POOL

_MAGIC = b"ipcmem"
_PREFIX_BYTES = len(_MAGIC) + 2

Kind: TypeAlias = Literal["device", "pinned", "host"]
Space: TypeAlias = Literal["store", "queue", "topic", "service", "cache"]
Count: TypeAlias = Annotated[int, Meta(ge=0, le=1 << 62)]
Index: TypeAlias = Annotated[int, Meta(ge=0, lt=1 << 32)]
Fence: TypeAlias = Annotated[int, Meta(ge=0)]
Seconds: TypeAlias = Annotated[float, Meta(ge=0)]
T = TypeVar("T")


class Message(Struct, tag=True):
    pass


class Failure(Message):
    error: str
    text: str


# The descriptor socket


class Hello(Message):
    """Makes a client, which lives as long as this connection until it sends `Born`."""

    parent: bytes | None = None  # the token of the client that is about to fork
    pages: Index = 0


class Welcome(Message):
    """Comes with the ledger's descriptor."""

    identity: bytes
    token: bytes
    number: int
    pages: list[int]


class Born(Message):
    """Comes with a pidfd. From now on the client lives as long as that process."""

    name: str


class Renamed(Message):
    name: str


class Adopted(Message):
    pass


class Fetch(Message):
    grant: bytes


class Fetched(Message):
    """Comes with the granted descriptor."""


class Unmap(Message):
    segment: Index


class Unmapped(Message):
    segment: Index


class StillBusy(Message):
    """The client cannot unmap a retired segment until its GPU work ends, so nobody should wait for that."""

    segment: Index


class Restart(Message):
    force: bool


class Restarted(Message):
    """Comes from the new server."""

    server_pid: int
    release: str
    trouble: str  # why it could not apply all of the configuration, or nothing


# What replies carry


class PoolSettings(Struct, frozen=True):
    """What a registration asks for. None leaves a setting to the existing pool, or to the default."""

    name: str
    kind: str | None = None
    capacity: Count | None = None
    device: str | None = None  # a GPU's UUID
    uuid: UUID | None = None
    backing: str | None = None
    ticket_ttl: Seconds | None = None
    keep: Count | None = None


class PoolInfo(Struct, frozen=True):
    id: int
    uuid: UUID
    name: str
    kind: Kind
    capacity: int
    device: str | None
    backing: str
    ticket_ttl: float
    largest_buffer: int
    keep: int


class PoolStats(Struct, frozen=True):
    """A pool's use at one moment."""

    capacity: int  # bytes that the pool may grow to
    reserved: int  # bytes that it has taken from the machine
    used: int  # bytes in blocks that something refers to
    buffers: int  # how many such blocks there are
    in_transit: int  # references that are sent and not yet received


class SegmentGrant(Struct):
    pool: PoolInfo
    size: int
    grant: bytes
    descriptor: bytes  # whatever else the backing needs in order to map the segment
    has_holes: bool  # which populating or registering it would fill


class Room(Struct):
    found: bool
    soon: bool = False  # memory is on its way back, without anyone's having to drop a buffer
    why_not: str = ""


class Pong(Message):
    pass


class ClientUsage(Struct):
    pid: int | None
    process: str
    alive: bool
    buffers: int
    bytes: int
    pickles: int
    pickled_bytes: int
    oldest_pickle_seconds: float


class PoolStatus(Struct):
    info: PoolInfo
    stats: PoolStats
    holders: list[ClientUsage]


class ChannelSettings(Struct, frozen=True):
    maxsize: Index | None = None
    max_deliveries: Index | None = None
    pool: Index | None = None
    overflow: str | None = None
    owned: bool | None = None
    dead_letter: tuple[Index, Count] | None = None  # a block and its generation


class Stamp(Struct, frozen=True):
    """Of a value that goes to several daemons. Each gives it that version if it can, and never goes back."""

    series: UUID
    version: Count

    def is_covered_by(self, other: "Stamp | None") -> bool:
        return other is not None and other.series == self.series and other.version >= self.version


class Named(Struct):
    block: int
    generation: int
    version: int
    settings: ChannelSettings
    stamp: Stamp | None = None


class ValueStatus(Struct):
    name: str
    version: int
    bytes: int


class Process(Struct, frozen=True):
    pid: int | None  # None if the daemon cannot see it
    name: str


class ClaimStats(Process, frozen=True):
    age: float  # in seconds


class QueueStats(Struct, frozen=True):
    """A queue, a subscription or a service at one moment, and its totals since it was made."""

    items: int  # that wait
    nbytes: int  # of their blocks
    oldest_age: float  # in seconds since its put; 0 if none waits
    puts: int
    gets: int  # items that a get has returned, or whose claim has ended well
    redeliveries: int
    dropped: int
    claims: list[ClaimStats]  # oldest first
    waiting_to_get: list[Process]
    waiting_to_put: list[Process]


class QueueStatus(Struct):
    """A queue, a service, or one subscriber's side of a topic."""

    name: str | None
    id: str
    owner: Process | None
    dead_letter: str | None  # that queue's id, unless they are its own
    maxsize: int
    waiting: int
    claimed: int
    dropped: int
    shut_down: bool
    nbytes: int
    oldest_age: float
    puts: int
    gets: int
    redeliveries: int
    claims: list[ClaimStats]
    waiting_to_get: list[Process]
    waiting_to_put: list[Process]
    dead_letters: int = 0  # of its own, which are not listed as a queue
    dead_letter_bytes: int = 0


class TopicStatus(Struct):
    name: str
    subscribers: list[QueueStatus]


class CacheStats(Struct, frozen=True):
    """A cache at one moment, and its totals in all processes since it was made."""

    items: int  # samples that it has
    nbytes: int  # that they take, with their index
    capacity: int
    hits: int
    misses: int


class CacheStatus(CacheStats, frozen=True):
    length: int  # of its source
    name: str | None
    id: str


class Status(Struct):
    pid: int
    server_pid: int
    restarts: int
    version: int
    uptime_seconds: float
    clients: int
    reaped_bytes: int
    pools: list[PoolStatus]
    values: list[ValueStatus]
    queues: list[QueueStatus]
    topics: list[TopicStatus]
    services: list[QueueStatus]
    caches: list[CacheStatus]


class Collected(Struct):
    pickles: int
    freed_bytes: int


class Audit(Struct):
    """Totals since the server started. While `reaped` stands still, so does `repaired`, unless a count is wrong."""

    repaired: int  # counts that were too high, less those that were too low
    reaped: int  # references that their process left behind as it ended


# Requests. The type argument is that of the reply.


class Request(Message, Generic[T]):
    pass


class Ping(Request[Pong]):
    """May be sent while another request of the same socket is in progress."""


class RegisterPool(Request[PoolInfo]):
    settings: PoolSettings


class FindPool(Request[PoolInfo]):
    key: str | int  # a name, a UUID or an id


class ListPools(Request[list[PoolInfo]]):
    pass


class RemovePool(Request[None]):
    pool: Index


class GetStats(Request[PoolStats]):
    pool: Index


class Trim(Request[int]):
    pool: Index


class MakeRoom(Request[Room]):
    pool: Index
    size: Count
    explain: bool  # why there is none, since the client will give up or has waited long
    urgent: bool = False  # it has waited for a while


class Stock(Request[None]):
    """Makes blocks of many sizes free at once, as far as there is room."""

    pool: Index
    demands: list[tuple[Count, Index]]  # each a size, and how many blocks of it


class GrantSegment(Request[SegmentGrant]):
    segment: Index
    mapping: bool  # the client will keep it mapped until told otherwise
    registering: bool = False  # with CUDA, unless it has holes


class GrantPages(Request[list[int]]):
    count: Index


class GrantCounter(Request[int]):
    pass


class KernelsMayOutlive(Request[None]):
    """Whether this client's GPU work may run on after it has ended, as under MPS."""

    may: bool


class Bind(Request[Named]):
    space: Space
    name: str
    block: Index
    generation: Count
    settings: ChannelSettings = ChannelSettings()
    fences: list[Fence] = []  # a stored value is complete once they have passed
    replace: bool = True  # a stored value that exists
    stamp: Stamp | None = None


class NextVersion(Request[int]):
    """That which a value would get if it were stored now."""

    name: str


class LookUp(Request[Named | None]):
    space: Space
    name: str


class Unbind(Request[bool]):
    space: Space
    name: str
    only: tuple[Index, Count] | None = None  # the block and generation that it must name


class ListNames(Request[list[str]]):
    space: Space


class DeleteChannel(Request[None]):
    space: Space
    name: str | None
    block: Index
    generation: Count


class DeleteCache(Request[None]):
    name: str | None
    block: Index
    generation: Count


class MoveDeadLetters(Request[None]):
    """Those that have failed in that queue or wait for room in it. By default, of all that the client holds."""

    queue: tuple[Index, Count] | None = None


class DiscardLetters(Request[int]):
    """That queue's own. The reply says how many."""

    block: Index
    generation: Count


class CheckLetters(Request[None]):
    """Raises NeverFits if unread dead letters leave no room for so many bytes."""

    pool: Index
    size: Count


class GetQueueStatus(Request[QueueStatus]):
    block: Index
    generation: Count


class GetStatus(Request[Status]):
    pass


class GetAudit(Request[Audit]):
    pass


class Collect(Request[Collected]):
    older_than: Seconds


class Stop(Request[None]):
    pass


class Call(Struct, Generic[T], array_like=True):
    token: bytes
    request: T
    restarts: int | None = None  # as the ledger had it: a later server answers OUTDATED, so no server has it twice
    lane: Annotated[int, Meta(ge=0, lt=LANES)] = 0  # that no other call in progress has
    serial: Count = 0  # rises with each call, and stays when one is sent again


class Reply(Message, Generic[T], tag="Reply"):
    value: T


ANY_REQUEST: Any = functools.reduce(operator.or_, Request.__subclasses__())
ANY_CALL: Any = Call[ANY_REQUEST]
OUTDATED = Failure("ProtocolError", "this call was meant for an earlier server: send it again")

_ERRORS: dict[str, type[Exception]] = {
    **{name: error for name, error in vars(errors).items() if isinstance(error, type)},
    "ValueError": ValueError,
}


def checksum(name: str) -> int:
    """It says where in the ledger clients wait for a stored value."""
    return zlib.crc32(name.encode())


def failure_of(error: Exception) -> Failure:
    name = next((base.__name__ for base in type(error).__mro__ if base.__name__ in _ERRORS), None)
    return Failure(name, str(error)) if name else Failure("IpcMemError", f"the daemon failed: {error!r}")


@functools.cache
def _prefix(version: int) -> bytes:
    return _MAGIC + version.to_bytes(2, "big")


def encode(message: Struct, version: int | None = None) -> bytes:
    """The only other `version` is RESTART_VERSION."""
    return _prefix(VERSION if version is None else version) + msgspec.msgpack.encode(message)


def version_of(data: bytes) -> int | None:
    is_ours = data.startswith(_MAGIC) and len(data) >= _PREFIX_BYTES
    return int.from_bytes(data[len(_MAGIC) : _PREFIX_BYTES], "big") if is_ours else None


@functools.cache
def _decoder(expected: Any) -> msgspec.msgpack.Decoder[Any]:
    return msgspec.msgpack.Decoder(expected)


def decode(data: bytes, expected: Any, version: int | None = None) -> Any:
    """Raises ProtocolError for anything but the expected type, and the error that a Failure describes."""
    if not data.startswith(_prefix(VERSION if version is None else version)):
        if (theirs := version_of(data)) is not None:
            raise errors.ProtocolError(
                f"this side speaks ipcmem protocol {VERSION} and the other {theirs}: "
                "run the daemon and its clients from the same release"
            )
        raise errors.ProtocolError("the other side does not speak ipcmem's protocol")
    try:
        message = _decoder(expected).decode(data[_PREFIX_BYTES:])
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise errors.ProtocolError(f"malformed message: {error}") from None
    if isinstance(message, Failure):
        raise _ERRORS.get(message.error, errors.IpcMemError)(message.text)
    return message


@functools.cache
def reply_type(request: Any) -> Any:
    reply: Any = Reply
    return reply[request.__orig_bases__[0].__args__[0]] | Failure
