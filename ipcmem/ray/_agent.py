"""One small actor on each node, which moves messages between daemons through Ray's object store.

It is an ordinary client of its daemon, so whatever it holds when it is killed returns to the pools.
"""

import asyncio
import collections
import contextlib
import functools
import gc
import math
import os
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, ParamSpec, TypeAlias, TypeVar

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ipcmem import protocol
from ipcmem.client.client import session_of_client
from ipcmem.client.memory.pool import Pool, named_pool
from ipcmem.client.objects import crossing
from ipcmem.client.objects.contents import Contents
from ipcmem.client.objects.crossing import Chunk, Manifest, Name
from ipcmem.client.session.session import Session
from ipcmem.errors import IpcMemError, StaleBuffer
from ipcmem.ray import _actors
from ipcmem.ray._places import MEMORY_SECONDS, Location, Site, pool_at_home
from ipcmem.ray._spread import Edition, Holding
from ipcmem.settings.sizes import MiB

IDLE_SECONDS = 60.0
_CHUNKS_IN_FLIGHT = 4  # from one node
_SMALLEST_CHUNK, _LARGEST_CHUNK = 8 * MiB, 64 * MiB  # each costs Ray some milliseconds, whatever its size
_FEWEST_CHUNKS = 8  # in an object, and in an object store
_COLLECTING_SECONDS = 5.0
_THREADS = 64  # most of them only wait, for a fence or for memory
_MOST_CALLS = 10_000
_NO_MESSAGE = 0, 0  # generations start at 1
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.01, 0.25  # between asking whether results are still wanted

P = ParamSpec("P")
T = TypeVar("T")
Target: TypeAlias = tuple[Site, tuple[str, ...]]  # a daemon, and a pool for each block


@functools.lru_cache(4096)
def agent_of(node: str) -> _actors.Actor:
    """It has no GPU of Ray's, and must see them all."""
    return _actors.Actor(
        Agent,
        f"agent {node}",
        scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False),
        max_concurrency=_MOST_CALLS,
        runtime_env={"env_vars": {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}},
    )


class _Activity:
    def __init__(self) -> None:
        self.calls, self.last, self.last_failure = 0, time.monotonic(), -math.inf

    @property
    def idle_seconds(self) -> float:
        return 0 if self.calls else time.monotonic() - self.last


_activity = _Activity()


def _work(method: Callable[P, Awaitable[T]]) -> Callable[P, Coroutine[Any, Any, T]]:
    @functools.wraps(method)
    async def counted(*arguments: P.args, **keywords: P.kwargs) -> T:
        _activity.calls += 1
        try:
            return await method(*arguments, **keywords)
        except BaseException:
            _activity.last_failure = time.monotonic()
            raise
        finally:
            _activity.calls, _activity.last = _activity.calls - 1, time.monotonic()

    return counted


def _open(location: Location) -> Contents:
    return crossing.open_message(location.site.session(), location.message)


def _holding(edition: Edition, site: Site, named: protocol.Named) -> Holding:
    """A daemon that has a later edition has no message of this one to pass on."""
    message = (named.block, named.generation) if named.stamp == edition.stamp else _NO_MESSAGE
    return Holding(edition, Location(site, message), named.version)


def _store(name: str, edition: Edition, site: Site, contents: Contents) -> Holding:
    """After a death, a call can come twice or late. The daemon then keeps what it has."""
    request = protocol.Bind("store", name, *contents.message, stamp=edition.stamp)
    return _holding(edition, site, site.session().link.call(request))


class Agent:
    def __init__(self) -> None:
        if "CUDA_VISIBLE_DEVICES" in _actors.inherited_variables():  # the choice of whichever actor came first
            del os.environ["CUDA_VISIBLE_DEVICES"]
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_THREADS))
        self._node = _actors.this_node()
        store = next(node for node in ray.nodes() if node["NodeID"] == self._node)["Resources"]["object_store_memory"]
        self._chunk_bytes = min(int(store) // _FEWEST_CHUNKS, _LARGEST_CHUNK)
        self._own: Session | None = None
        self._windows = collections.defaultdict[str, asyncio.Semaphore](lambda: asyncio.Semaphore(_CHUNKS_IN_FLIGHT))
        self._copies: dict[Site, dict[Name, dict[Target, asyncio.Task[Contents]]]] = {}  # of other nodes' results
        self._last_copy = 0.0
        self._fetching = collections.defaultdict[str, asyncio.Lock](asyncio.Lock)
        self._retiring = False
        self._chores = {asyncio.create_task(self._keep_house())}

    async def _keep_house(self) -> None:
        """Ray's autoscaler keeps a node that has an actor, so this one leaves a node on which nothing happens."""
        while True:
            await asyncio.sleep(1)
            if time.monotonic() - _activity.last_failure < _COLLECTING_SECONDS:
                gc.collect()  # the errors of futures and tasks keep their frames, and so blocks, in cycles
            was_retiring = self._retiring  # which its coordinator has heard by now
            if _activity.idle_seconds > IDLE_SECONDS and await asyncio.to_thread(self._has_company):
                _activity.last = time.monotonic()
            self._retiring = _activity.idle_seconds > IDLE_SECONDS and not self._copies
            if was_retiring and self._retiring:
                ray.kill(ray.get_runtime_context().current_actor)

    def _has_company(self) -> bool:
        with contextlib.suppress(IpcMemError):
            return self._own is not None and self._own.link.call(protocol.GetStatus()).clients > 1
        return False

    # The sending side

    @_work
    async def describe(self, location: Location) -> tuple[Manifest, int]:
        return await asyncio.to_thread(lambda: crossing.describe(_open(location))), self._chunk_bytes

    @_work
    async def read(self, site: Site, chunk: Chunk) -> list[crossing.Bytes]:
        return await asyncio.to_thread(lambda: crossing.read(site.session(), chunk))

    @_work
    async def gone(self, site: Site, messages: list[Name]) -> list[Name]:
        session = await asyncio.to_thread(site.session)
        return [message for message in messages if not session.is_live(*message)]

    # The receiving side

    async def _ask(self, site: Site, method: str, *arguments: Any) -> Any:
        if site.node == self._node:
            return await getattr(self, method)(*arguments)
        return await agent_of(site.node).ask(method, *arguments)

    async def _fetch(self, location: Location, session: Session, pools: Callable[[], list[Pool]]) -> Contents:
        """While one chunk crosses the network, another is copied into the object store, and a third out of it."""
        manifest, chunk_bytes = await self._ask(location.site, "describe", location)
        until = time.monotonic() + MEMORY_SECONDS
        arrival = await asyncio.to_thread(lambda: crossing.Arrival(session, manifest, pools(), until))

        async def carry(chunks: Iterator[Chunk]) -> None:
            for chunk in chunks:
                async with self._windows[location.site.node]:
                    await asyncio.to_thread(
                        arrival.write, chunk, await self._ask(location.site, "read", location.site, chunk)
                    )

        wanted = max(math.ceil(sum(manifest.sizes) / _FEWEST_CHUNKS), _SMALLEST_CHUNK)
        chunks = manifest.chunks(min(wanted, chunk_bytes, self._chunk_bytes))
        lanes = [asyncio.create_task(carry(chunks)) for _ in range(_CHUNKS_IN_FLIGHT)]
        try:
            await asyncio.gather(*lanes)
            return await asyncio.to_thread(arrival.finish)
        finally:
            for lane in lanes:
                lane.cancel()
            arrival.close()

    # Results

    @_work
    async def receive(self, result: Location, site: Site, pools: tuple[str, ...]) -> Name:
        """A copy of the result in those pools. It is made once, and lasts as long as the result."""
        if result.site not in self._copies:
            self._copies[result.site] = {}
            self._chores.add(chore := asyncio.create_task(self._drop_copies(result.site)))
            chore.add_done_callback(self._chores.discard)
        copies, target = self._copies[result.site].setdefault(result.message, {}), (site, pools)
        if target not in copies:
            first = next((copy for (other, _), copy in copies.items() if other == site), None)
            copies[target] = asyncio.create_task(self._copy(result, target, first))
            self._last_copy = time.monotonic()
        copy = copies[target]
        try:
            return (await copy).message
        except Exception:
            if copies.get(target) is copy:
                del copies[target]
            raise

    async def _copy(self, result: Location, target: Target, first: asyncio.Task[Contents] | None) -> Contents:
        """A receiver on a second GPU is served from the first one's copy, and not over the network again."""
        if first is not None and result.site.node != self._node:
            with contextlib.suppress(Exception):
                result = Location(target[0], (await first).message)
        session = await asyncio.to_thread(target[0].session)
        return await self._fetch(result, session, lambda: [named_pool(session, name) for name in target[1]])

    async def _drop_copies(self, origin: Site) -> None:
        """Asking covers every way in which a result can end, the death of its sender or its node too."""
        copies = self._copies[origin]
        while copies:
            await asyncio.sleep(min(max((time.monotonic() - self._last_copy) / 4, _SHORTEST_PAUSE), _LONGEST_PAUSE))
            messages = list(copies)
            with contextlib.suppress(Exception):  # if nobody can say, they go, and can be fetched again
                messages = await self._ask(origin, "gone", origin, messages)
            for message in messages:
                del copies[message]
        del self._copies[origin]

    # Broadcasts

    @_work
    async def survey(self, name: str | None, site: Site | None = None) -> tuple[Site, int]:
        """The node's daemon, which this starts if need be, and the least version that it can give the name."""
        if site is None:
            session = self._own = await asyncio.to_thread(session_of_client)
        else:
            session = await asyncio.to_thread(site.session)
        least = await asyncio.to_thread(session.link.call, protocol.NextVersion(name)) if name else 0
        return Site.of(self._node, session), least

    async def outlast(self, site: Site) -> bool:
        """Returns True when that daemon has stopped, or False when this actor retires."""
        session = await asyncio.to_thread(site.session)
        while not session.dead and not (self._retiring and _activity.idle_seconds > IDLE_SECONDS):
            await asyncio.sleep(_LONGEST_PAUSE)
        return session.dead

    @_work
    async def adopt(self, name: str, edition: Edition, location: Location) -> Holding:
        """Stores a message that is in its daemon already."""
        return await asyncio.to_thread(lambda: _store(name, edition, location.site, _open(location)))

    @_work
    async def send(self, name: str, held: Holding, target: Site) -> Holding | None:
        """None if the value is no longer here. It stays meanwhile, so that newer versions cannot starve a slow node."""
        try:
            contents = await asyncio.to_thread(_open, held.location)
        except StaleBuffer:
            return None
        try:
            arrived: Holding = await self._ask(target, "fetch", name, held, target)
            return arrived
        finally:
            del contents

    @_work
    async def fetch(self, name: str, held: Holding, site: Site) -> Holding:
        async with self._fetching[name]:
            session, homes = await asyncio.to_thread(site.session), held.edition.homes
            named = await asyncio.to_thread(session.link.call, protocol.LookUp("store", name))
            if named and held.edition.stamp.is_covered_by(named.stamp):
                return _holding(held.edition, site, named)
            contents = await self._fetch(
                held.location, session, lambda: [pool_at_home(session, each) for each in homes]
            )
            return await asyncio.to_thread(_store, name, held.edition, site, contents)
