"""The commands that talk to a running daemon."""

import contextlib
import difflib
import itertools
import sys
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import msgspec
import typer
from rich.console import Console
from rich.live import Live
from rich.text import Text

from ipcmem import protocol
from ipcmem.cli import tables
from ipcmem.errors import DaemonUnavailable, IpcMemError
from ipcmem.settings.address import Address
from ipcmem.settings.checks import check_name
from ipcmem.settings.durations import parse_duration
from ipcmem.settings.sizes import format_size

if TYPE_CHECKING:
    from ipcmem.client.transport.link import Link

commands = typer.Typer()

AddressOption = Annotated[
    str | None,
    typer.Option(
        "--address",
        metavar="ipc://PATH",
        help="The daemon's address. Default: $IPCMEM_ADDRESS, else that of your own daemon.",
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")]

_ANSWER_SECONDS = 5.0
_STOP_SECONDS = 30.0
_RESTART_SECONDS = 600.0  # reserving a new pool takes about a second per GiB
_ANY_KIND = "queue, topic, service, cache or value"
_SPACES: dict[str, protocol.Space] = {
    "queue": "queue",
    "topic": "topic",
    "service": "service",
    "cache": "cache",
    "value": "store",
}


def observe(address: str | None) -> "contextlib.closing[Link]":
    """Reaches a daemon without starting one, and without counting as its client."""
    from ipcmem.client.transport.link import Link

    place = Address.given(address) or Address.per_user()
    return contextlib.closing(Link(place, time.monotonic() + _ANSWER_SECONDS, protocol.Hello()))


def _picture(link: "Link", with_holders: bool) -> Iterator[str]:
    status, width = link.call(protocol.GetStatus()), Console().width if sys.stdout.isatty() else sys.maxsize
    yield tables.title(str(link.address), status)
    for table in itertools.chain(tables.summary(status), tables.holders(status) if with_holders else ()):
        yield from tables.lines(table, width)


def _show(address: str | None, as_json: bool, with_holders: bool) -> None:
    with observe(address) as link:
        if as_json:
            everything = tables.as_json(str(link.address), link.call(protocol.GetStatus()))
            print(msgspec.json.format(msgspec.json.encode(everything)).decode())
        else:
            print("\n".join(_picture(link, with_holders)))


@commands.command()
def status(address: AddressOption = None, json: JsonOption = False) -> None:
    """Show the daemon, its pools, queues, services and caches."""
    _show(address, json, with_holders=False)


@commands.command()
def ls(address: AddressOption = None, json: JsonOption = False) -> None:
    """Show who waits for what, and who holds the memory.

    Adds to what status shows: who waits at each queue or has claimed its items, who holds buffers and unloaded pickles,
    and the stored values.
    """
    _show(address, json, with_holders=True)


@commands.command()
def top(
    address: AddressOption = None,
    interval: Annotated[str, typer.Option(metavar="TIME", help="Between updates, like 500ms or 2s.")] = "1s",
) -> None:
    """Show the same as ls, live."""
    seconds = parse_duration(interval, "--interval")
    if not 0.1 <= seconds <= 3600:
        raise ValueError(f"--interval {interval!r} must be from 0.1 s to an hour")
    if not sys.stdout.isatty():
        raise ValueError("top needs a terminal: use `ipcmem ls` in a script")
    with (
        observe(address) as link,
        contextlib.suppress(KeyboardInterrupt),
        Live(console=Console(), screen=True, auto_refresh=False) as live,
    ):
        while True:
            shown = itertools.islice(_picture(link, True), live.console.height)
            live.update(Text("\n".join([*shown, "", "Ctrl-C quits."])), refresh=True)
            link.has_ended(within=seconds)


@commands.command()
def gc(
    older_than: Annotated[
        str,
        typer.Option(metavar="AGE", help="Like 90s, 10min or 1.5h. Loading a collected pickle gives StaleBuffer."),
    ] = "10m",
    address: AddressOption = None,
) -> None:
    """Free the buffers that only old, unloaded pickles keep alive."""
    seconds = parse_duration(older_than, "--older-than", needs_unit=True)
    with observe(address) as link:
        collected = link.call(protocol.Collect(seconds))
    print(f"collected {collected.pickles} unloaded pickle(s), which freed {format_size(collected.freed_bytes)}")


def _discard_dead_letters(address: str | None, name: str) -> None:
    with observe(address) as link:
        if (named := link.call(protocol.LookUp("queue", check_name(name, "queue")))) is None:
            raise IpcMemError(f'no queue is called "{name}": `ipcmem ls` lists the names')
        count = link.call(protocol.DiscardLetters(named.block, named.generation))
    print(f'discarded {count} dead letter(s) of the queue "{name}"')


@commands.command()
def rm(
    name: str,
    kind: Annotated[
        str | None,
        typer.Option("--type", metavar="TYPE", help=f"{_ANY_KIND}, if several have that name."),
    ] = None,
    dead_letters: Annotated[
        bool, typer.Option("--dead-letters", help="Keep the queue, and discard only its own dead letters.")
    ] = False,
    address: AddressOption = None,
) -> None:
    """Delete a queue with its items, a topic, a service, a cache, or a stored value."""
    if dead_letters:
        return _discard_dead_letters(address, name)
    kinds = list(_SPACES) if kind is None else [kind.strip().lower()]
    if kinds[0] not in _SPACES:
        raise ValueError(f"--type must be {_ANY_KIND}, not {kind!r}")
    check_name(name, _ANY_KIND)
    with observe(address) as link:
        found = [(kind, named) for kind in kinds if (named := link.call(protocol.LookUp(_SPACES[kind], name)))]
        if not found:
            known = [known for kind in kinds for known in link.call(protocol.ListNames(_SPACES[kind]))]
            close = [*(other for other in known if other.casefold() == name.strip().casefold())]
            close += difflib.get_close_matches(name, known[:10_000], 1)
            advice = f'did you mean "{close[0]}"?' if close else "`ipcmem ls` lists the names"
            raise IpcMemError(f'no {_ANY_KIND if kind is None else kinds[0]} is called "{name}": {advice}')
        if len(found) > 1:
            raise ValueError(f'"{name}" is a {" and a ".join(kind for kind, _ in found)}: say which with --type')
        ((kind, named),) = found
        for other in link.call(protocol.GetStatus()).queues if kind == "queue" else ():
            if other.dead_letter == f"{named.block}.{named.generation}":
                source = "a nameless queue" if other.name is None else f'queue "{other.name}"'
                raise IpcMemError(f'{source} would lose its dead letters without "{name}": delete that one first')
        if kind == "value":
            link.call(protocol.Unbind("store", name))
        elif kind == "cache":
            link.call(protocol.DeleteCache(name, named.block, named.generation))
        else:
            link.call(protocol.DeleteChannel(_SPACES[kind], name, named.block, named.generation))
    print(f'deleted the {kind} "{name}"')


@commands.command()
def restart(
    force: Annotated[bool, typer.Option("--force", help='Even if that costs the buffers of "mempool" pools.')] = False,
    address: AddressOption = None,
) -> None:
    """Replace the daemon's server, and lose nothing.

    The new one is the release now installed, and reads the configuration file again. If it cannot take over, the old
    one goes on.
    """
    from ipcmem.client.transport.dialing import ask_for_restart

    place = Address.given(address) or Address.per_user()
    done = ask_for_restart(place, force, time.monotonic() + _RESTART_SECONDS)
    print(f"restarted the daemon at {place}: its server is ipcmem {done.release}, pid {done.server_pid}")
    if done.trouble:
        raise IpcMemError(f"the configuration is not fully applied: {done.trouble}")


@commands.command()
def stop(address: AddressOption = None) -> None:
    """Stop the daemon. Buffers that workers have mapped stay valid."""
    with observe(address) as link:
        with contextlib.suppress(DaemonUnavailable):  # it may be gone before its reply is out
            link.call(protocol.Stop())
        if not link.has_ended(within=_STOP_SECONDS):
            raise DaemonUnavailable(f"the daemon at {link.address} is still running")
    print(f"stopped the daemon at {link.address}")
