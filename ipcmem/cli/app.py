"""The commands and their options. Each imports only its own side, so the daemon never loads the client."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from ipcmem import __version__
from ipcmem.errors import IpcMemError

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

AddressOption = Annotated[
    str | None,
    typer.Option(
        "--address",
        metavar="ipc://PATH",
        help="The daemon's address. Default: $IPCMEM_ADDRESS, else that of your own daemon.",
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")]


def _print_version(asked: bool) -> None:
    if asked:
        print(f"ipcmem {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Zero-copy GPU, pinned and host arrays between processes."""


@app.command()
def demo(
    frames: Annotated[int, typer.Option(min=1, help="How many frames to pass.")] = 2000,
    memory: Annotated[
        str | None,
        typer.Option(metavar="POOL", help='"host", "pinned" or "cuda:N". Default: the best that the machine has.'),
    ] = None,
) -> None:
    """Pass frames through three processes, and check every one."""
    from ipcmem.cli import demo

    raise typer.Exit(demo.run(frames, memory))


@app.command()
def serve(
    address: AddressOption = None,
    pool: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KEY=VALUE,...",
            help="A pool to register, like name=frames,kind=device,capacity=8GiB,device=0. Repeatable.",
        ),
    ] = None,
    config: Annotated[Path | None, typer.Option(metavar="FILE", help="A TOML file. Flags override it.")] = None,
    allow_uid: Annotated[list[int] | None, typer.Option(metavar="N", help="Admit this user too. Repeatable.")] = None,
    allow_gid: Annotated[list[int] | None, typer.Option(metavar="N", help="Admit this group too. Repeatable.")] = None,
    metrics: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Serve Prometheus metrics at this loopback address.")
    ] = None,
) -> None:
    """Run the daemon.

    It stays in the foreground until SIGTERM, SIGHUP, Ctrl-C or `ipcmem stop`."""
    from ipcmem.daemon import launch

    flags = [("config", config), ("address", address), ("metrics", metrics), *(("pool", each) for each in pool or ())]
    flags += [("allow-uid", str(n)) for n in allow_uid or ()] + [("allow-gid", str(n)) for n in allow_gid or ()]
    launch.become_daemon([f"--{name}={value}" for name, value in flags if value is not None])


@app.command()
def status(address: AddressOption = None, json: JsonOption = False) -> None:
    """Show the daemon, its pools and its queues."""
    from ipcmem.cli import operate

    operate.show(address, json, with_holders=False)


@app.command()
def ls(address: AddressOption = None, json: JsonOption = False) -> None:
    """Show who waits for what, and who holds the memory.

    Adds to what status shows: who waits at each queue or has claimed its items, who holds buffers and unloaded pickles,
    and the stored values.
    """
    from ipcmem.cli import operate

    operate.show(address, json, with_holders=True)


@app.command()
def top(
    address: AddressOption = None,
    interval: Annotated[str, typer.Option(metavar="TIME", help="Between updates, like 500ms or 2s.")] = "1s",
) -> None:
    """Show the same as ls, live."""
    from ipcmem.cli import operate

    operate.top(address, interval)


@app.command()
def doctor(address: AddressOption = None) -> None:
    """Check the driver, each backing, the limits and the daemon."""
    from ipcmem.cli import doctor

    raise typer.Exit(doctor.run(address))


@app.command()
def gc(
    older_than: Annotated[
        str,
        typer.Option(metavar="AGE", help="Like 90s, 10min or 1.5h. Loading a collected pickle gives StaleBuffer."),
    ] = "10m",
    address: AddressOption = None,
) -> None:
    """Free the buffers that only old, unloaded pickles keep alive."""
    from ipcmem.cli import operate

    operate.gc(address, older_than)


@app.command()
def rm(
    name: str,
    kind: Annotated[
        str | None, typer.Option("--type", metavar="TYPE", help="queue, topic or value, if several have that name.")
    ] = None,
    dead_letters: Annotated[
        bool, typer.Option("--dead-letters", help="Keep the queue, and discard only its own dead letters.")
    ] = False,
    address: AddressOption = None,
) -> None:
    """Delete a queue with its items, a topic, or a stored value."""
    from ipcmem.cli import operate

    if dead_letters:
        operate.discard_letters(address, name)
    else:
        operate.remove(address, name, kind)


@app.command()
def restart(
    force: Annotated[bool, typer.Option("--force", help='Even if that costs the buffers of "mempool" pools.')] = False,
    address: AddressOption = None,
) -> None:
    """Replace the daemon's server, and lose nothing.

    The new one is the release now installed, and reads the configuration file again. If it cannot take over, the old
    one goes on.
    """
    from ipcmem.cli import operate

    operate.restart(address, force)


@app.command()
def stop(address: AddressOption = None) -> None:
    """Stop the daemon. Buffers that workers have mapped stay valid."""
    from ipcmem.cli import operate

    operate.stop(address)


def main() -> None:
    """Exits with 2 for a mistake in the arguments, and with 1 for any other failure."""
    try:
        app(prog_name="ipcmem")
    except (IpcMemError, OSError, ValueError) as error:
        print(f"ipcmem: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, ValueError) else 1)
