"""One server's life: it starts a daemon or takes one over, and serves until it is told to stop or to leave."""

import argparse
import asyncio
import gc
import os
import signal
import socket
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ipcmem.backing import pages
from ipcmem.daemon import holder
from ipcmem.errors import IpcMemError
from ipcmem.server import config, log, restart
from ipcmem.server.config import Options
from ipcmem.server.ledger import LEDGER_BYTES
from ipcmem.server.pacing import in_background
from ipcmem.server.responder import Responder
from ipcmem.server.state.descriptor_store import DescriptorStore
from ipcmem.server.state.saved import Daemon, Saved
from ipcmem.server.status import metrics
from ipcmem.server.transport.admission import Admission
from ipcmem.server.transport.control import Control
from ipcmem.server.transport.listeners import Listeners
from ipcmem.system import linux

_THREADS = 256  # at most; with few, large segments in the making would hold up a small one
_LOOK_SECONDS = 0.5
_TRIES_UNREACHABLE = 4
_JOURNALS = "journal-0", "journal-1"


class Server:
    def __init__(self, store: DescriptorStore, flags: argparse.Namespace) -> None:
        self._store, self._flags = store, flags
        self._failure: BaseException | None = None

    def run(self, ready: Callable[[], None]) -> None:
        """Calls `ready` once clients can connect and the pools exist. The process must end when it returns."""
        loop = asyncio.new_event_loop()
        loop.set_default_executor(ThreadPoolExecutor(_THREADS))
        loop.run_until_complete(self._serve(ready))

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        """The server ends if it fails."""

        def note_end(task: "asyncio.Task[None]") -> None:
            if error := task.exception():
                self._failure = self._failure or error
                self._responder.stopping.set()

        in_background(work).add_done_callback(note_end)

    async def _serve(self, ready: Callable[[], None]) -> None:
        is_first = not all(name in self._store.left for name in _JOURNALS)
        sockets = await self._start() if is_first else self._take_over()
        responder, address = self._responder, self._saved.daemon.options.address
        self._control = Control(responder, address)
        for listener in sockets:
            self._accept(listener)
        self._spawn(self._control.serve())
        self._spawn(responder.keep_sweeping())
        self._spawn(responder.keep_house(self._flags.idle))
        self._spawn(self._stay_reachable())
        gc.freeze()  # or each full collection would read all the modules
        if is_first:
            log.info("listening at %s", address)
            self._report_ready(ready)
        else:
            log.info("took over at %s, with %d client(s)", address, len(responder.members.living))
            self._spawn(self._finish_taking_over(ready))
        await responder.stopping.wait()
        self._control.close()
        if self._failure:
            raise self._failure

    def _report_ready(self, ready: Callable[[], None]) -> None:
        self._store.report_ready()
        ready()

    def _set_up(self, saved: Saved, ledger_fd: int) -> None:
        self._saved, self._responder = saved, Responder(saved, self._store, ledger_fd)
        self._metrics = metrics.Endpoint(self._responder.status)
        self._restarts = restart.Restarts(self._responder, saved, self._store)
        self._admission = Admission(
            self._responder, saved, self._store, lambda *asked: self._spawn(self._restarts.attempt(*asked))
        )
        # To systemd, a signal is the end unless it starts another server itself. The holder gets one of its own.
        loop, code = asyncio.get_running_loop(), holder.RESTART_CODE if self._store.has_holder else 0
        for number in holder.heeded_signals():
            loop.add_signal_handler(number, self._restarts.leave, code)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())

    async def _start(self) -> list[socket.socket]:
        """The journal goes into the store last, so a server that dies before then leaves nothing to take over."""
        if self._store.left:
            self._store.drop_left()
            self._store.await_drops()
        saved, options = Saved(), config.options(self._flags)
        self._listeners = Listeners(self._store, options)
        sockets = self._listeners.open()
        saved.daemon = Daemon(options, time.monotonic(), self._listeners.directory, LEDGER_BYTES)
        ledger_fd = linux.sealed_memfd("ipcmem-ledger", pages.whole_pages(LEDGER_BYTES))
        self._store.keep("ledger", ledger_fd, is_own=True)
        self._set_up(saved, ledger_fd)
        await self._configure(options)
        files = [linux.memfd("ipcmem-journal") for _ in _JOURNALS]
        saved.journal.write_to(files)
        for name, fd in zip(_JOURNALS, files, strict=True):
            self._store.keep(name, fd, is_own=True)
        return sockets

    def _take_over(self) -> list[socket.socket]:
        """Nothing is swept, and no client is heard, before all is in place."""
        files = [self._store.take(name) for name in _JOURNALS]
        saved = restart.load([os.pread(fd, os.fstat(fd).st_size, 0) for fd in files])
        if saved.daemon.is_stopping:
            os._exit(0)
        if old_workers := restart.describe_old_workers(saved):
            log.error("%s", old_workers)
        saved.daemon.restarts += 1
        saved.journal.write_to(files)
        self._set_up(saved, self._store.take("ledger"))
        self._listeners = Listeners(self._store, saved.daemon.options)
        sockets = self._listeners.take_over(saved.daemon.directory)
        self._admission.take_over()
        self._store.drop_left()
        self._responder.resume()
        return sockets

    async def _finish_taking_over(self, ready: Callable[[], None]) -> None:
        """Clients are served meanwhile. After a crash the settings stay, since the file may be half edited."""
        async with self._restarts.turn:
            daemon, trouble = self._saved.daemon, "the server that read it has died"
            if wants_reload := daemon.wants_reload:
                self._saved.amend(wants_reload=False)
                trouble = ""
            try:
                await self._metrics.serve(daemon.options.metrics)
            except IpcMemError as error:
                log.error("%s", error)
            try:
                if wants_reload:
                    await self._reload(daemon.options)
            except (IpcMemError, OSError, ValueError) as error:
                log.error("cannot apply the configuration: %s", trouble := str(error))
            self._report_ready(ready)
            self._restarts.answer(trouble)

    async def _reload(self, former: Options) -> None:
        options = await asyncio.to_thread(config.options, self._flags, former)
        self._responder.pools.reconfigure(options.pools)
        self._saved.amend(options=options)
        self._listeners.share(bool(options.guests))
        await self._configure(options)

    async def _configure(self, options: Options) -> None:
        await self._metrics.serve(options.metrics)
        for pool in options.pools:
            await self._responder.pools.configure(pool)

    def _accept(self, listener: socket.socket) -> None:
        if listener.type == socket.SOCK_STREAM:
            self._control.accept(listener)
        else:
            self._spawn(self._admission.serve(listener))

    async def _stay_reachable(self) -> None:
        """Binds the sockets again if a cleaner removes them. If it cannot, the daemon ends once it is empty."""
        failures = 0
        while True:
            await asyncio.sleep(_LOOK_SECONDS)
            self._listeners.dismiss_rivals()
            if not self._listeners.lost():
                continue
            await asyncio.sleep(_LOOK_SECONDS / 2)  # let it finish
            try:
                for listener in self._listeners.bind_again():
                    self._accept(listener)
            except (IpcMemError, OSError) as error:
                failures += 1
                if failures == _TRIES_UNREACHABLE:
                    log.error("the socket was removed, and cannot be bound again: %s", error)
                if failures >= _TRIES_UNREACHABLE and self._responder.is_empty():
                    log.error("stopping: nobody can reach this daemon")
                    self._responder.stopping.set()
            else:
                failures = 0
                log.warning("the socket was removed, and is bound again")
