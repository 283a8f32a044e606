"""The daemon's status as Prometheus metrics."""

import asyncio
from collections import Counter
from collections.abc import Callable, Coroutine, Iterator
from typing import Any, TypeAlias

from ipcmem.errors import IpcMemError
from ipcmem.protocol import Process, Status

ReadStatus: TypeAlias = Callable[[], Coroutine[Any, Any, Status]]

_POOL_GAUGES = {
    "capacity": ("ipcmem_pool_capacity_bytes", "What the pool may grow to."),
    "reserved": ("ipcmem_pool_reserved_bytes", "What it has taken from the machine."),
    "used": ("ipcmem_pool_used_bytes", "What is referred to."),
    "buffers": ("ipcmem_pool_buffers", "Blocks that are referred to."),
    "in_transit": ("ipcmem_pool_in_transit", "References that are sent and not yet received."),
}
_QUEUE_GAUGES = {
    "waiting": ("ipcmem_queue_items", "Items that wait."),
    "nbytes": ("ipcmem_queue_bytes", "Of the items that wait."),
    "oldest_age": ("ipcmem_queue_oldest_age_seconds", "Since the oldest item that waits was put."),
    "claimed": ("ipcmem_queue_claims", "Items that are claimed."),
    "dead_letters": ("ipcmem_queue_dead_letters", "Failed items that wait in the queue's own dead letters."),
    "dead_letter_bytes": ("ipcmem_queue_dead_letter_bytes", "Of those."),
}
_QUEUE_COUNTERS = {
    "puts": ("ipcmem_queue_puts", "Items that were put."),
    "gets": ("ipcmem_queue_gets", "Items that were taken for good."),
    "redeliveries": ("ipcmem_queue_redeliveries", "Items that came back after a failure."),
    "dropped": ("ipcmem_queue_drops", "Items that used up their deliveries, or were pushed out."),
}


def _families(status: Status) -> Iterator[Any]:
    from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

    yield GaugeMetricFamily("ipcmem_clients", "Connected processes.", status.clients)
    yield GaugeMetricFamily("ipcmem_stored_values", "Names in the store.", len(status.values))
    yield CounterMetricFamily("ipcmem_reaped_bytes", "What came back from processes that ended.", status.reaped_bytes)
    yield CounterMetricFamily("ipcmem_restarts", "Servers that took over from another.", status.restarts)
    for field, (name, text) in _POOL_GAUGES.items():
        family = GaugeMetricFamily(name, text, labels=["pool", "kind"])
        for pool in status.pools:
            family.add_metric([pool.info.name, pool.info.kind], getattr(pool.stats, field))
        yield family

    queues = [(("queue", queue.name), queue) for queue in status.queues if queue.name]
    queues += [(("topic", topic.name), queue) for topic in status.topics for queue in topic.subscribers]
    for field in ("waiting", "claimed", "dropped"):
        totals: Counter[tuple[str, str]] = Counter()
        for labels, queue in queues:
            totals[labels] += getattr(queue, field)
        text = f"Items {field}; for a topic, summed over its present subscribers."
        family = GaugeMetricFamily(f"ipcmem_items_{field}", text, labels=["type", "name"])
        for labels, total in totals.items():
            family.add_metric(labels, total)
        yield family
    yield from _queue_families(status)


def _queue_families(status: Status) -> Iterator[Any]:
    """Of every queue and subscription. Only those without a name of their own need an id."""
    from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

    queues = [(["queue", queue.name or "", "" if queue.name else queue.id], queue) for queue in status.queues]
    queues += [(["subscription", t.name, queue.id], queue) for t in status.topics for queue in t.subscribers]
    names = ["type", "name", "id"]
    for kind, fields in (GaugeMetricFamily, _QUEUE_GAUGES), (CounterMetricFamily, _QUEUE_COUNTERS):
        for field, (name, text) in fields.items():
            family = kind(name, text, labels=names)
            for labels, queue in queues:
                family.add_metric(labels, getattr(queue, field))
            yield family
    names += "pid", "process"
    ages = GaugeMetricFamily("ipcmem_queue_claim_age_seconds", "Of the process's oldest claim.", labels=names)
    waits = GaugeMetricFamily("ipcmem_queue_waiting", "Processes that wait to get, or to put.", labels=[*names, "to"])
    for labels, queue in queues:
        for who, age in {_who(claim): claim.age for claim in reversed(queue.claims)}.items():
            ages.add_metric([*labels, *who], age)
        for end, processes in ("get", queue.waiting_to_get), ("put", queue.waiting_to_put):
            for who, count in Counter(map(_who, processes)).items():
                waits.add_metric([*labels, *who, end], count)
    yield from (ages, waits)


def _who(process: Process) -> tuple[str, str]:
    return str(process.pid or "?"), process.name


class _Collector:
    def __init__(self, status: ReadStatus) -> None:
        self._status, self._loop = status, asyncio.get_running_loop()

    def collect(self) -> Iterator[Any]:
        """Runs on the HTTP server's thread, and the books may be read only on the loop's."""
        return _families(asyncio.run_coroutine_threadsafe(self._status(), self._loop).result(timeout=30))


def _start(endpoint: tuple[str, int], collector: _Collector | None) -> Any:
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
    def __init__(self, status: ReadStatus) -> None:
        self._collector = _Collector(status)
        self._place: tuple[str, int] | None = None
        self._server: Any = None

    async def serve(self, place: tuple[str, int] | None) -> None:
        """There from now on, or with None nowhere. If it raises, nothing has changed."""
        if place != self._place:
            server = place and await asyncio.to_thread(_start, place, self._collector)
            former, self._server, self._place = self._server, server, place
            if former is not None:
                await asyncio.to_thread(former.shutdown)
                former.server_close()
