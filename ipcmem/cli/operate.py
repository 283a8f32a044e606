"""The commands that talk to a running daemon."""

import contextlib
import math
import re
import sys
import time
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ipcmem import protocol
from ipcmem.address import Address
from ipcmem.client.link import Link
from ipcmem.errors import DaemonUnavailable
from ipcmem.sizes import format_size

_ANSWER_SECONDS = 5.0
_STOP_SECONDS = 30.0
_UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1}


def _connect(address: str | None) -> "contextlib.closing[Link]":
    place = Address.given(address) or Address.per_user()
    return contextlib.closing(Link(place, time.monotonic() + _ANSWER_SECONDS, protocol.Hello()))


def _parse_age(text: str) -> float:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([smhd])|0", text.strip(), re.ASCII)
    if match is None:
        raise ValueError(f"--older-than {text!r} is not an age: write it like 90s, 10m, 2h or 1d")
    return float(match[1]) * _UNITS[match[2]] if match[1] else 0.0


def _format_age(seconds: float) -> str:
    unit = next((unit for unit, length in _UNITS.items() if seconds >= 2 * length), "s")
    return f"{math.floor(seconds / _UNITS[unit])}{unit}"


def _table(headers: str, rows: Iterable[Sequence[object]]) -> Table:
    """A header that starts with ">" is set to the right. Cells are never read as markup."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for header in headers.split(","):
        table.add_column(header.lstrip(">"), justify="right" if header[0] == ">" else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text(str(cell)) for cell in row))
    return table


def _console() -> Console:
    return Console(highlight=False, markup=False, emoji=False, width=None if sys.stdout.isatty() else 400)


def _print_json(value: object) -> None:
    print(msgspec.json.format(msgspec.json.encode(value)).decode())


def _describe_pool(pool: protocol.PoolStatus) -> dict[str, Any]:
    settings = {key: getattr(pool.info, key) for key in ("name", "uuid", "kind", "device", "backing", "ticket_ttl")}
    return settings | msgspec.structs.asdict(pool.stats)


def status(address: str | None, as_json: bool) -> None:
    with _connect(address) as link:
        found = link.call(protocol.GetStatus())
    if as_json:
        daemon = {"address": str(link.address), "pid": found.pid, "protocol": found.version}
        pools = [_describe_pool(pool) for pool in found.pools]
        _print_json(daemon | {"uptime_seconds": found.uptime_seconds, "clients": found.clients, "pools": pools})
        return
    console = _console()
    console.print(f"{link.address}: pid {found.pid}, up {_format_age(found.uptime_seconds)}, {found.clients} client(s)")
    rows = [
        (
            pool.info.name,
            f"{pool.info.kind}/{pool.info.backing}",
            *(format_size(size) for size in (pool.stats.used, pool.stats.reserved, pool.stats.capacity)),
            pool.stats.buffers,
            pool.stats.in_transit,
        )
        for pool in found.pools
    ]
    console.print(_table("pool,memory,>used,>reserved,>capacity,>buffers,>in transit", rows) if rows else "no pools")


def ls(address: str | None, as_json: bool) -> None:
    with _connect(address) as link:
        found = link.call(protocol.GetStatus())
    holdings = [(pool.info.name, holding) for pool in found.pools for holding in pool.holders]
    if as_json:
        _print_json({"holders": [{"pool": name, **msgspec.structs.asdict(holding)} for name, holding in holdings]})
        return
    rows = [
        (
            name,
            holding.pid or "?",
            holding.process + ("" if holding.alive else " (dead)"),
            holding.buffers,
            format_size(holding.bytes),
            holding.pickles,
            format_size(holding.pickled_bytes),
            _format_age(holding.oldest_pickle_seconds) if holding.pickles else "",
        )
        for name, holding in holdings
    ]
    headers = "pool,>pid,process,>buffers,>held,>unloaded pickles,>in them,>oldest"
    _console().print(_table(headers, rows) if rows else "nobody holds a buffer")


def gc(address: str | None, older_than: str) -> None:
    age = _parse_age(older_than)
    with _connect(address) as link:
        collected = link.call(protocol.Collect(age))
    print(f"collected {collected.pickles} unloaded pickle(s), which freed {format_size(collected.freed_bytes)}")


def stop(address: str | None) -> None:
    with _connect(address) as link:
        with contextlib.suppress(DaemonUnavailable):  # it may be gone before its reply is out
            link.call(protocol.Stop())
        if not link.has_ended(within=_STOP_SECONDS):
            raise DaemonUnavailable(f"the daemon at {link.address} is still running")
    print(f"stopped the daemon at {link.address}")
