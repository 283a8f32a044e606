"""The server, as the holder or systemd starts it. An old holder starts a new release, so these flags can only grow."""

import argparse
import contextlib
import logging
import os
import sys
import traceback
from pathlib import Path
from typing import NoReturn

from ipcmem.daemon import holder
from ipcmem.errors import IpcMemError
from ipcmem.server import restart
from ipcmem.server.run import Server
from ipcmem.server.state.descriptor_store import CannotTakeOver, DescriptorStore
from ipcmem.server.transport.listeners import AddressInUse
from ipcmem.system import descriptors


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser()
    parser.add_argument("--config", type=Path)
    parser.add_argument("--address")
    parser.add_argument("--pool", action="append", default=[])
    parser.add_argument("--allow-uid", type=int, action="append", default=[])
    parser.add_argument("--allow-gid", type=int, action="append", default=[])
    parser.add_argument("--metrics")
    parser.add_argument("--idle", type=float, help="stop after so many seconds empty and unused")
    parser.add_argument("--quiet", action="store_true")
    parser.add_argument("--report", action="store_true", help='say "ready", or why not, on standard output')
    parser.add_argument("--check", action="store_true", help="only report on taking over the journal on standard input")
    return parser.parse_args()


def _report(flags: argparse.Namespace, line: str) -> None:
    if flags.report or flags.check:
        with contextlib.suppress(OSError):  # the starter has gone
            os.write(sys.stdout.fileno(), line.encode(errors="replace"))


def _run(flags: argparse.Namespace) -> int:
    is_awaited = flags.report or flags.check
    try:
        if flags.check:
            restart.check(sys.stdin.buffer.read(), flags)
            _report(flags, "ready")
        else:
            store = DescriptorStore()
            is_awaited &= not store.left
            Server(store, flags).run(lambda: _report(flags, "ready"))
    except (IpcMemError, OSError, ValueError) as error:
        if flags.report and isinstance(error, AddressInUse):
            _report(flags, "ready")  # another starter won the race
            return 0
        _report(flags, str(error))
        if not is_awaited:
            print(f"ipcmem: {error}", file=sys.stderr)
        return os.EX_CONFIG if isinstance(error, CannotTakeOver) else 2 if isinstance(error, ValueError) else 1
    return 0


def main() -> NoReturn:
    """A server has nothing to save as it ends, so it does not wait for its threads."""
    flags, code = _parse(), 1
    logging.basicConfig(
        level=logging.WARNING if flags.quiet else logging.INFO, format="%(asctime)s ipcmem %(levelname)s %(message)s"
    )
    descriptors.fill_standard()
    holder.name_process("ipcmem-server")
    holder.raise_limit("NOFILE")
    try:
        code = _run(flags)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(code)


if __name__ == "__main__":
    main()
