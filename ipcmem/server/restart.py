"""`ipcmem restart`: the server asks the installed release whether it could take over, and leaves only if it could."""

import argparse
import asyncio
import contextlib
import os
import socket
import subprocess
import sys
from collections.abc import Sequence
from typing import NoReturn

from ipcmem import __version__, protocol
from ipcmem.backing import BACKINGS
from ipcmem.daemon import holder
from ipcmem.errors import IpcMemError, PoolExhausted, PoolInUse
from ipcmem.server import config, log
from ipcmem.server.ledger import LEDGER_BYTES
from ipcmem.server.memory.registry import Registry
from ipcmem.server.responder import Responder
from ipcmem.server.state.descriptor_store import CannotTakeOver, DescriptorStore
from ipcmem.server.state.saved import Saved
from ipcmem.server.status import metrics
from ipcmem.settings.checks import as_printable
from ipcmem.settings.sizes import format_size
from ipcmem.system import descriptors

_CHECK_SECONDS = 60
_LONGEST_REFUSAL = 100_000  # it may name every worker, and must fit into one packet
_ASKER = "restart"  # in the store, the connection that awaits the new server's answer


def load(contents: Sequence[bytes]) -> Saved:
    """What an earlier server has saved, if this release can go on with it."""
    saved = Saved(contents)
    if saved.is_empty or saved.daemon.ledger_bytes != LEDGER_BYTES:
        raise CannotTakeOver("the daemon's ledger has another format than this release's")
    return saved


def describe_old_workers(saved: Saved) -> str:
    """Those that this release cannot serve, or nothing. A command that only asks has no pages, and is no worker."""
    living = (member for member in saved.members.values() if member.died is None and member.pages)
    old = [member for member in living if member.version != protocol.VERSION]
    if not old:
        return ""
    return (
        f"this release speaks protocol {protocol.VERSION}, and {len(old)} connected worker(s) speak {old[0].version}. "
        f"End them first: {', '.join(map(str, old))}"
    )


def check(snapshot: bytes, flags: argparse.Namespace) -> None:
    """Runs in a process of the new release, on a copy of the journal. Raises what taking over would."""
    saved = load([snapshot])
    if old_workers := describe_old_workers(saved):  # only here: once the old server has left, refusing loses all
        raise CannotTakeOver(old_workers)
    options = config.options(flags, former := saved.daemon.options)
    metrics.check(options.metrics, former.metrics)
    registry = Registry(saved)
    registry.readjust(options.pools)
    for pool in options.pools:
        info, backing = asyncio.run(registry.register(pool.settings))
        backing = backing or BACKINGS[info.backing](info.kind, info.device)
        reserved = sum(segment.size for segment in saved.segments.values() if segment.pool == info.id)
        if pool.reserve and 0 < (room := backing.room()) < info.capacity - reserved:
            wanted = f'{format_size(info.capacity)} for "{info.name}"'
            raise PoolExhausted(f"cannot reserve {wanted}: the machine has {format_size(room)} to spare")


def _ask_successor(snapshot: bytes) -> None:
    try:
        done = subprocess.run([*sys.orig_argv, "--check"], input=snapshot, capture_output=True, timeout=_CHECK_SECONDS)
    except subprocess.TimeoutExpired:
        raise CannotTakeOver(f"the new server did not start within {_CHECK_SECONDS} s") from None
    if done.returncode or not done.stdout.endswith(b"ready"):
        said = (done.stdout or done.stderr).decode(errors="replace").strip().rpartition("\n")[2]
        said = as_printable(said[:_LONGEST_REFUSAL])
        raise CannotTakeOver(said or f"the new server {holder.describe_end(done.returncode)}")


def _tell(asker: socket.socket, message: protocol.Message) -> None:
    with asker, contextlib.suppress(OSError):
        asker.send(protocol.encode(message, protocol.RESTART_VERSION))


class Restarts:
    def __init__(self, responder: Responder, saved: Saved, store: DescriptorStore) -> None:
        self._responder, self._saved, self._store = responder, saved, store
        self._asker = socket.socket(fileno=store.take(_ASKER)) if _ASKER in store.left else None
        self.turn = asyncio.Lock()  # also held until this server has answered for its own coming

    async def attempt(self, asker: socket.socket, force: bool) -> None:
        async with self.turn:
            try:
                await self._spare_buffers(force, for_good=False)
                await asyncio.to_thread(_ask_successor, self._saved.journal.snapshot())
                if descriptors.is_hung_up(asker.fileno()):
                    raise IpcMemError("the command was given up")
                await self._spare_buffers(force, for_good=True)
                log.info("restarting")
                self.leave(holder.RESTART_CODE, asker)
            except (IpcMemError, OSError) as error:
                log.warning("not restarting: %s", error)
                _tell(asker, protocol.Failure("IpcMemError", f"cannot restart, so the old server goes on: {error}"))

    async def _spare_buffers(self, force: bool, for_good: bool) -> None:
        if not force and (pools := await self._responder.shrinker.endangered(for_good)):
            raise PoolInUse(
                f'the memory of a "mempool" pool would end with it, and {"; ".join(pools)}. '
                "Drop those buffers, or pass --force"
            )

    def leave(self, code: int, asker: socket.socket | None = None) -> NoReturn:
        """Ends this server on purpose. The next one reads the configuration again."""
        self._responder.pools.save_histories()
        self._saved.amend(wants_reload=True)
        if asker is not None:
            self._store.keep(_ASKER, asker.fileno(), is_own=True)
        os._exit(code)

    def answer(self, trouble: str) -> None:
        if self._asker is not None:
            _tell(self._asker, protocol.Restarted(os.getpid(), __version__, trouble))
            self._store.drop(_ASKER)
