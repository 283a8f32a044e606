"""Runs a daemon until it is told to stop."""

import asyncio
import contextlib
import logging
import resource
import signal
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ipcmem.address import Address
from ipcmem.protocol import PoolSettings
from ipcmem.server import door, listeners, metrics
from ipcmem.server.control import Control
from ipcmem.server.service import Service

log = logging.getLogger("ipcmem")


@dataclass(frozen=True)
class PoolOptions:
    settings: PoolSettings
    reserve: bool = False  # take the whole capacity at start, and keep it


@dataclass(frozen=True)
class Options:
    address: Address
    pools: Sequence[PoolOptions] = ()
    guests: door.Guests = door.Guests()  # noqa: RUF009  (frozen)
    metrics: tuple[str, int] | None = None
    owner: int | None = None  # a pidfd: the daemon ends with that process
    idle_seconds: float | None = None


def run(options: Options, ready: Callable[[], None]) -> None:
    """Calls `ready` once clients can connect and the pools exist."""
    # Each client takes a few descriptors, and each segment one.
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    asyncio.run(_serve(options, ready))


async def _serve(options: Options, ready: Callable[[], None]) -> None:
    service = Service()
    loop = asyncio.get_running_loop()
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, service.stopping.set)
    if options.owner is not None:
        loop.add_reader(options.owner, service.stopping.set)
    with (
        listeners.listen(options.address, shared=bool(options.guests)) as (control_socket, door_socket),
        contextlib.closing(Control(service, options.address, control_socket)) as control,
        metrics.serving(options.metrics, service.status) if options.metrics else contextlib.nullcontext(),
    ):
        for pool in options.pools:
            info = await service.pools.register(pool.settings)
            if pool.reserve:
                await service.pools.reserve(info.id)
        async with asyncio.TaskGroup() as group:
            tasks = [
                group.create_task(control.serve()),
                group.create_task(door.serve(service, door_socket, options.guests)),
                group.create_task(service.keep_house(options.idle_seconds)),
            ]
            log.info("listening at %s", options.address)
            ready()
            await service.stopping.wait()
            for task in tasks:
                task.cancel()
    log.info("stopped")
