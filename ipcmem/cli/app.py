"""The program, and the commands that need no running daemon. The client is slow to load, so only its users do."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from ipcmem import __version__
from ipcmem.cli.operate import AddressOption, commands
from ipcmem.daemon import launch
from ipcmem.errors import IpcMemError

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.add_typer(commands)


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
    flags = [("config", config), ("address", address), ("metrics", metrics), *(("pool", each) for each in pool or ())]
    flags += [("allow-uid", str(n)) for n in allow_uid or ()] + [("allow-gid", str(n)) for n in allow_gid or ()]
    launch.become_daemon([f"--{name}={value}" for name, value in flags if value is not None])


@app.command()
def doctor(address: AddressOption = None) -> None:
    """Check the driver, each backing, the limits and the daemon."""
    from ipcmem.cli import doctor

    raise typer.Exit(doctor.run(address))


def main() -> None:
    """Exits with 2 for a mistake in the arguments, and with 1 for any other failure."""
    try:
        app(prog_name="ipcmem")
    except (IpcMemError, OSError, ValueError) as error:
        print(f"ipcmem: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, ValueError) else 1)
