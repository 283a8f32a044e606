"""The daemon's status as tables and as JSON. Names that users chose are never read as markup."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

from msgspec.structs import asdict
from rich.cells import cell_len, chop_cells

from ipcmem.protocol import CacheStatus, ClientUsage, Process, QueueStatus, Status
from ipcmem.settings.sizes import format_size

_TIME_UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_NARROWEST = 6

Table: TypeAlias = tuple[str, Sequence[Sequence[object]]]  # a header that starts with ">" is set to the right


def _age(seconds: float) -> str:
    unit = next((unit for unit, length in _TIME_UNITS.items() if seconds >= 2 * length), "s")
    return f"{math.floor(seconds / _TIME_UNITS[unit])}{unit}"


def lines(table: Table, width: int) -> Iterator[str]:
    """None if there are no rows. Text that is too wide is folded. rich's own tables take a minute for 100,000 rows."""
    headers, rows = table[0].split(","), table[1]
    if not rows:
        return
    columns = [list(map(str, cells)) for cells in itertools.zip_longest(headers, *rows, fillvalue="")]
    for column in columns:
        column[0] = column[0].lstrip(">")
    widths = [max(map(_measure(column), column)) for column in columns]
    foldable = [place for place, header in enumerate(headers) if header[0] != ">"]
    for _ in range(excess := sum(widths) + 2 * (len(widths) - 1) - width):
        widest = max(foldable, key=widths.__getitem__)
        widths[widest] -= widths[widest] > _NARROWEST
    if excess > 0:
        folded = (itertools.zip_longest(*map(_fold, row, widths), fillvalue="") for row in zip(*columns, strict=True))
        columns = list(map(list, zip(*itertools.chain.from_iterable(folded), strict=True)))
    found = ["  ".join(row).rstrip() for row in zip(*map(_pad, columns, widths, headers), strict=True)]
    head = max(len(_fold(header.lstrip(">"), most)) for header, most in zip(headers, widths, strict=True))
    yield from ("", *found[:head], "-" * (sum(widths) + 2 * (len(widths) - 1)), *found[head:])


def _measure(column: list[str]) -> Callable[[str], int]:
    return len if all(map(str.isascii, column)) else cell_len


def _fold(text: str, width: int) -> list[str]:
    return [text] if cell_len(text) <= width else chop_cells(text, width)


def _pad(column: list[str], width: int, header: str) -> list[str]:
    measure, pad = _measure(column), str.rjust if header[0] == ">" else str.ljust
    return [pad(text, width + len(text) - measure(text)) for text in column]


def _usages(status: Status) -> list[tuple[str, ClientUsage]]:
    found = [(pool.info.name, usage) for pool in status.pools for usage in pool.holders]
    return sorted(found, key=lambda pair: -pair[1].bytes - pair[1].pickled_bytes)


def _queues(status: Status) -> list[tuple[str, str, QueueStatus]]:
    """Each with what to call it, and its type."""
    kinds = ("queue", status.queues), ("service", status.services)
    queues = [(queue.name or f"(nameless {queue.id})", kind, queue) for kind, listed in kinds for queue in listed]
    return queues + [(f"{t.name} ({q.id})", "subscriber", q) for t in status.topics for q in t.subscribers]


def title(address: str, status: Status) -> str:
    restarts = f", {status.restarts} restart(s)" * bool(status.restarts)
    return f"{address}: pid {status.pid}, up {_age(status.uptime_seconds)}{restarts}, {status.clients} client(s)"


def summary(status: Status) -> Iterator[Table]:
    pools = [
        (
            pool.info.name,
            f"{pool.info.kind}/{pool.info.backing}",
            *(format_size(size) for size in (pool.stats.used, pool.stats.reserved, pool.stats.capacity)),
            pool.stats.buffers,
            pool.stats.in_transit,
        )
        for pool in status.pools
    ]
    yield "pool,memory,>used,>reserved,>capacity,>buffers,>in transit", pools
    rows = [
        (
            name,
            kind + " (shut down)" * q.shut_down,
            f"{q.waiting}/{q.maxsize}",
            format_size(q.nbytes),
            _age(q.oldest_age) if q.waiting else "",
            *(q.claimed, q.puts, q.gets, q.redeliveries, q.dropped),
        )
        for name, kind, q in _queues(status)
    ]
    unheard = [(topic.name, "topic, no subscribers") for topic in status.topics if not topic.subscribers]
    yield "name,type,>waiting,>size,>oldest,>claimed,>puts,>gets,>again,>dropped", [*rows, *unheard]
    failed = [(name, q) for name, _, q in _queues(status) if q.dead_letters]
    letters = [(name, q.dead_letters, format_size(q.dead_letter_bytes)) for name, q in failed]
    yield "queue,>dead letters,>size", letters
    yield "cache,>samples,>size,>capacity,>hits,>misses,>hit rate", list(map(_cache, status.caches))


def _cache(cache: CacheStatus) -> tuple[object, ...]:
    lookups = cache.hits + cache.misses
    return (
        cache.name or f"(nameless {cache.id})",
        f"{cache.items}/{cache.length}",
        *(format_size(cache.nbytes), format_size(cache.capacity), cache.hits, cache.misses),
        f"{cache.hits / lookups:.1%}" if lookups else "",
    )


def _activity(queue: QueueStatus) -> Iterator[tuple[Process, str]]:
    for _, claims in itertools.groupby(sorted(queue.claims, key=_who), _who):
        oldest, *others = claims
        yield oldest, f"has claimed {len(others) + 1} for {_age(oldest.age)}"
    yield from ((process, "waits to get") for process in queue.waiting_to_get)
    yield from ((process, "waits to put") for process in queue.waiting_to_put)
    if queue.owner is not None:
        yield queue.owner, "owns it"


def _who(process: Process) -> tuple[int, str]:
    return process.pid or 0, process.name


def holders(status: Status) -> Iterator[Table]:
    doings = [(name, who.pid or "?", who.name, what) for name, _, q in _queues(status) for who, what in _activity(q)]
    yield "queue,>pid,process,state", doings
    rows = [
        (
            name,
            usage.pid or "?",
            usage.process + " (dead)" * (not usage.alive),
            usage.buffers,
            format_size(usage.bytes),
            f"{usage.pickles}, {format_size(usage.pickled_bytes)}" if usage.pickles else "",
            _age(usage.oldest_pickle_seconds) if usage.pickles else "",
        )
        for name, usage in _usages(status)
    ]
    yield "pool,>pid,process,>buffers,>held,>unloaded pickles,>oldest", rows
    yield "stored value,>version,>size", [(v.name, v.version, format_size(v.bytes)) for v in status.values]


def as_json(address: str, status: Status) -> dict[str, Any]:
    settings = "name", "uuid", "kind", "device", "backing", "ticket_ttl", "keep"
    return {
        "address": address,
        "pid": status.pid,
        "server_pid": status.server_pid,
        "restarts": status.restarts,
        "protocol": status.version,
        "uptime_seconds": status.uptime_seconds,
        "clients": status.clients,
        "pools": [{key: getattr(pool.info, key) for key in settings} | asdict(pool.stats) for pool in status.pools],
        "holders": [{"pool": name, **asdict(usage)} for name, usage in _usages(status)],
        "values": status.values,
        "queues": status.queues,
        "topics": status.topics,
        "services": status.services,
        "caches": status.caches,
    }
