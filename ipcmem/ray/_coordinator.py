"""The actor on the head node that numbers broadcasts, and sees that every node gets the latest. It moves no bytes."""

import asyncio
import collections
import contextlib
import logging
import math
import pickle
import time
from collections.abc import Coroutine
from dataclasses import dataclass
from typing import Any, TypeAlias

import ray
from ray.experimental import internal_kv

from ipcmem.errors import DaemonUnavailable, IpcMemError, StaleBuffer
from ipcmem.protocol import PoolSettings, Stamp
from ipcmem.ray import _actors
from ipcmem.ray._actors import TransferFailed
from ipcmem.ray._agent import agent_of
from ipcmem.ray._places import Location, Site
from ipcmem.ray._spread import Edition, Holding, Spread

log = logging.getLogger("ipcmem")

_TICK_SECONDS = 0.5
_SURVEY_SECONDS = 10.0  # after which a silent node no longer holds up the others
_TROUBLE_SECONDS = 30.0  # by when Ray has noticed a dead node
_TURN_SECONDS, _SLOWEST_RATE = 10.0, 50e6  # a transfer that takes longer than both allow has lost its sender's turn

Job: TypeAlias = tuple[str | None, str]  # to bring a name to a node, or with None to find its daemon


@dataclass
class _Trouble:
    error: Exception
    version: float  # that it befell; infinite if it concerns them all
    since: float
    retry_at: float

    @property
    def is_lasting(self) -> bool:
        """A death explains most errors, and the next attempt goes round it."""
        is_a_refusal = isinstance(self.error, IpcMemError)
        is_a_loss = isinstance(self.error, StaleBuffer | DaemonUnavailable | TransferFailed)
        return (is_a_refusal and not is_a_loss) or time.monotonic() - self.since > _TROUBLE_SECONDS


@dataclass
class _Transfer:
    source: bytes
    target: bytes
    overdue_at: float


class Coordinator:
    """What it must remember is in Ray's own key-value store, so it can be killed at any time."""

    def __init__(self) -> None:
        self._namespace = f"{_actors.NAMESPACE} {_actors.scope()}"
        self._spreads: dict[str, Spread] = {
            key.decode(): pickle.loads(internal_kv._internal_kv_get(key, namespace=self._namespace))
            for key in internal_kv._internal_kv_list(b"", namespace=self._namespace)
        }
        self._nodes: dict[str, Site | None] = {}
        self._transfers = collections.defaultdict[str, dict[str, _Transfer]](dict)  # by name and node
        self._jobs: dict[Job, asyncio.Task[None]] = {}
        self._troubles: dict[Job, _Trouble] = {}
        self._followers: dict[Site, asyncio.Task[None]] = {}
        self._turns = collections.defaultdict[str, asyncio.Lock](asyncio.Lock)
        self._news = asyncio.Event()
        self._watching = asyncio.create_task(self._watch())

    def _save(self, name: str) -> None:
        internal_kv._internal_kv_put(name, pickle.dumps(self._spreads[name]), namespace=self._namespace)

    # Nodes

    async def _watch(self) -> None:
        while True:
            try:
                self._list_nodes()
                self._schedule(*self._spreads)
            except Exception:
                log.exception("cannot look after the broadcasts")
            await asyncio.sleep(_TICK_SECONDS)

    def _list_nodes(self) -> None:
        self._nodes = {node["NodeID"]: self._nodes.get(node["NodeID"]) for node in ray.nodes() if node["Alive"]}
        self._troubles = {job: trouble for job, trouble in self._troubles.items() if job[1] in self._nodes}

    async def _survey(self, node: str, name: str | None = None) -> int:
        site, least = await agent_of(node).ask("survey", name)
        if node in self._nodes:
            self._nodes[node] = site
            if site not in self._followers:
                self._followers[site] = asyncio.create_task(self._follow(site))
        return int(least)

    async def _follow(self, site: Site) -> None:
        """A daemon that takes another's place starts empty."""
        is_lost = True
        with contextlib.suppress(Exception):
            is_lost = await agent_of(site.node).ask("outlast", site, attempts=1)
        del self._followers[site]
        if is_lost:
            self._doubt(site)

    def _doubt(self, site: Site) -> None:
        """The node will be asked for its daemon again."""
        if self._nodes.get(site.node) == site:
            self._nodes[site.node] = None

    # Transfers

    def _trouble(self, job: Job, version: float) -> _Trouble | None:
        """That an earlier version found no room says nothing about this one."""
        trouble = self._troubles.get(job)
        return trouble if trouble and trouble.version >= version else None

    def _is_due(self, job: Job, version: float = math.inf) -> bool:
        trouble = self._trouble(job, version)
        return job not in self._jobs and (not trouble or trouble.retry_at <= time.monotonic())

    def _schedule(self, *names: str) -> None:
        for node, site in self._nodes.items():
            if site is None and self._is_due((None, node)):
                self._start((None, node), math.inf, self._survey(node))
        for name in names:
            transfers, now = self._transfers[name], time.monotonic()
            sending = {each.source for each in transfers.values() if now < each.overdue_at}
            excused = {each.target for each in transfers.values()}
            newest = self._spreads[name].newest(self._nodes)
            excused |= {
                each.identity for each in self._nodes.values() if each and not self._is_due((name, each.node), newest)
            }
            for held, site in self._spreads[name].pairs(self._nodes, sending, excused):
                overdue_at = now + _TURN_SECONDS + held.edition.nbytes / _SLOWEST_RATE
                transfers[site.node] = _Transfer(held.location.site.identity, site.identity, overdue_at)
                self._start((name, site.node), newest, self._transfer(name, held, site))
        self._news.set()
        self._news.clear()

    def _start(self, job: Job, version: float, work: Coroutine[Any, Any, object]) -> None:
        self._jobs[job] = asyncio.create_task(self._run(job, version, work))

    async def _run(self, job: Job, version: float, work: Coroutine[Any, Any, object]) -> None:
        try:
            await work
            self._troubles.pop(job, None)
        except Exception as error:
            now = time.monotonic()
            since = earlier.since if (earlier := self._trouble(job, version)) else now
            self._troubles[job] = _Trouble(error, version, since, now + min(max(now - since, 0.1), _TROUBLE_SECONDS))
        del self._jobs[job]
        self._schedule(*self._spreads if job[0] is None else [job[0]])

    async def _transfer(self, name: str, held: Holding, target: Site) -> None:
        try:
            arrived = await agent_of(held.location.site.node).ask("send", name, held, target)
        except Exception:
            self._doubt(target)
            raise
        finally:
            del self._transfers[name][target.node]
        if arrived is None:
            self._spreads[name].forget(held)
        else:
            self._spreads[name].record(arrived, self._nodes)
        self._save(name)

    # What `broadcast` calls

    async def _least_version(self, name: str, site: Site) -> int:
        """The same number must be new to every daemon."""
        self._list_nodes()
        surveys = [asyncio.create_task(self._survey(node, name)) for node in self._nodes]
        try:
            await asyncio.wait(surveys, timeout=_SURVEY_SECONDS)
            versions = [survey.result() for survey in surveys if survey.done() and not survey.exception()]
            if not versions or site not in self._nodes.values():  # a driver can have another daemon than its node
                versions.append((await agent_of(site.node).ask("survey", name, site))[1])
            return max(versions)
        finally:
            for survey in surveys:
                survey.cancel()

    async def publish(self, name: str, location: Location, homes: list[PoolSettings], nbytes: int) -> int:
        """Returns the version, once the sender's own daemon has it. From there it spreads without the sender."""
        async with self._turns[name]:
            least = await self._least_version(name, location.site)
            spread = self._spreads.setdefault(name, Spread())
            spread.last = version = max(spread.last + 1, least)
            edition = Edition(Stamp(spread.series, version), homes, nbytes)
            held = await agent_of(location.site.node).ask("adopt", name, edition, location)
            spread.record(held, self._nodes)
            self._save(name)
        self._troubles = {job: trouble for job, trouble in self._troubles.items() if job[0] is not None}
        self._schedule(name)
        return version

    async def lagging(self, name: str, version: int, seconds: float) -> list[str]:
        """Waits until every live node has that version or a later one, and returns those that do not have it yet."""
        spread, until = self._spreads[name], time.monotonic() + seconds
        if not self._nodes:  # it has only just been started again
            self._list_nodes()
        while nodes := spread.lagging(version, self._nodes):
            for (wanted, node), trouble in self._troubles.items():
                if wanted in (name, None) and node in nodes and trouble.version >= version and trouble.is_lasting:
                    kind = type(trouble.error) if isinstance(trouble.error, IpcMemError) else TransferFailed
                    raise kind(f'node {node} cannot get version {version} of "{name}": {trouble.error}')
            is_settled = all(self._nodes.values()) and not self._turns[name].locked()
            if is_settled and spread.newest(self._nodes) < version:
                raise TransferFailed(f'version {version} of "{name}" was lost before it reached every node')
            try:
                async with asyncio.timeout(until - time.monotonic()):
                    await self._news.wait()
            except TimeoutError:
                break
        return nodes


coordinator = _actors.Actor(
    Coordinator,
    "coordinator",
    scheduling_strategy="DEFAULT",
    resources={"node:__internal_head__": 0.001},
    max_restarts=-1,
)
