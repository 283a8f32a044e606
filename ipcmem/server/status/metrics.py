"""The daemon's status as Prometheus metrics."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Coroutine, Iterable, Iterator
from typing import Any

from ipcmem.errors import IpcMemError
from ipcmem.protocol import Process, Status

# Each table has a metric's name, the field that it shows, and its help. A name that ends in _total is a counter.
_OF_POOLS = [
    ("pool_capacity_bytes", "capacity", "What the pool may grow to."),
    ("pool_reserved_bytes", "reserved", "What it has taken from the machine."),
    ("pool_used_bytes", "used", "What is referred to."),
    ("pool_buffers", "buffers", "Blocks that are referred to."),
    ("pool_in_transit", "in_transit", "References that are sent and not yet received."),
]
_OF_NAMES = [
    (f"items_{field}", field, f"Items {field}; for a topic, summed over its present subscribers.")
    for field in ("waiting", "claimed", "dropped")
]
_OF_QUEUES = [
    ("queue_items", "waiting", "Items that wait."),
    ("queue_bytes", "nbytes", "Of the items that wait."),
    ("queue_oldest_age_seconds", "oldest_age", "Since the oldest item that waits was put."),
    ("queue_claims", "claimed", "Items that are claimed."),
    ("queue_dead_letters", "dead_letters", "Failed items that wait in the queue's own dead letters."),
    ("queue_dead_letter_bytes", "dead_letter_bytes", "Of those."),
    ("queue_puts_total", "puts", "Items that were put."),
    ("queue_gets_total", "gets", "Items that were taken for good."),
    ("queue_redeliveries_total", "redeliveries", "Items that came back after a failure."),
    ("queue_drops_total", "dropped", "Items that used up their deliveries, or were pushed out."),
]
_OF_CACHES = [
    ("cache_items", "items", "Samples that are stored."),
    ("cache_bytes", "nbytes", "Of those, with their index."),
    ("cache_capacity_bytes", "capacity", "What the cache may grow to."),
    ("cache_hits_total", "hits", "Lookups that found their sample."),
    ("cache_misses_total", "misses", "Lookups that asked the source."),
]


def _family(name: str, text: str, labels: str, samples: Iterable[tuple[tuple[str, ...], float]]) -> Any:
    """Samples with the same labels add up."""
    from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family, totals = kind(f"ipcmem_{name}", text, labels=labels.split()), defaultdict[tuple[str, ...], float](float)
    for key, value in samples:
        totals[key] += value
    for key, total in totals.items():
        family.add_metric(key, total)
    return family


def _families(status: Status) -> Iterator[Any]:
    yield _family("clients", "Connected processes.", "", [((), status.clients)])
    yield _family("stored_values", "Names in the store.", "", [((), len(status.values))])
    yield _family("reaped_bytes_total", "What came back from processes that ended.", "", [((), status.reaped_bytes)])
    yield _family("restarts_total", "Servers that took over from another.", "", [((), status.restarts)])
    pools = [((pool.info.name, pool.info.kind), pool.stats) for pool in status.pools]
    # Only a queue without a name of its own needs an id.
    kinds = ("queue", status.queues), ("service", status.services)
    queues = [((kind, q.name or "", "" if q.name else q.id), q) for kind, listed in kinds for q in listed]
    queues += [(("subscription", t.name, queue.id), queue) for t in status.topics for queue in t.subscribers]
    names = [((kind.replace("subscription", "topic"), name), queue) for (kind, name, _), queue in queues if name]
    caches = [((cache.name or "", "" if cache.name else cache.id), cache) for cache in status.caches]
    tables = (
        (_OF_POOLS, "pool kind", pools),
        (_OF_NAMES, "type name", names),
        (_OF_QUEUES, "type name id", queues),
        (_OF_CACHES, "name id", caches),
    )
    for table, labels, rows in tables:
        for name, field, text in table:
            yield _family(name, text, labels, ((key, getattr(row, field)) for key, row in rows))
    ages = {(*key, *_who(claim)): claim.age for key, queue in queues for claim in reversed(queue.claims)}
    yield _family("queue_claim_age_seconds", "Of the process's oldest claim.", "type name id pid process", ages.items())
    waits = [((*key, *_who(each), "get"), 1) for key, queue in queues for each in queue.waiting_to_get]
    waits += [((*key, *_who(each), "put"), 1) for key, queue in queues for each in queue.waiting_to_put]
    yield _family("queue_waiting", "Processes that wait to get, or to put.", "type name id pid process to", waits)


def _who(process: Process) -> tuple[str, str]:
    return str(process.pid or "?"), process.name


def _start(endpoint: tuple[str, int], collector: "Endpoint | None") -> Any:
    try:
        import prometheus_client
    except ImportError:
        raise IpcMemError("metrics need prometheus-client: pip install prometheus-client") from None
    registry = prometheus_client.CollectorRegistry()
    if collector is not None:
        registry.register(collector)
    try:
        return prometheus_client.start_http_server(endpoint[1], endpoint[0], registry)[0]
    except OSError as error:
        raise IpcMemError(f"cannot serve metrics at {endpoint[0]}:{endpoint[1]}: {error.strerror}") from None


def check(endpoint: tuple[str, int] | None, former: tuple[str, int] | None) -> None:
    """For a process that ends at once. The old server still has the former port."""
    if endpoint is not None:
        _start((endpoint[0], 0) if endpoint == former else endpoint, None)


class Endpoint:
    def __init__(self, status: Callable[[], Coroutine[Any, Any, Status]]) -> None:
        self._status, self._loop = status, asyncio.get_running_loop()
        self._place: tuple[str, int] | None = None
        self._server: Any = None

    def collect(self) -> Iterator[Any]:
        """Runs on the HTTP server's thread, and the books may be read only on the loop's."""
        return _families(asyncio.run_coroutine_threadsafe(self._status(), self._loop).result(timeout=30))

    async def serve(self, place: tuple[str, int] | None) -> None:
        """There from now on, or with None nowhere. If it raises, nothing has changed."""
        if place != self._place:
            server = place and await asyncio.to_thread(_start, place, self)
            former, self._server, self._place = self._server, server, place
            if former is not None:
                await asyncio.to_thread(former.shutdown)
                former.server_close()
