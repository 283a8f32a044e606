"""`ipcmem restart`: upgrades, a new configuration, refusals, and a server that keeps dying."""

import contextlib
import functools
import importlib.util
import math
import os
import shutil
import signal
import socket
from pathlib import Path

import pytest

import ipcmem
from ipcmem import protocol
from ipcmem.cli.operate import observe
from tests.support import (
    PATIENCE,
    ROOT,
    MiB,
    cli,
    free_port,
    holds,
    in_a_child,
    kill_server,
    pattern,
    python,
    read_stored,
    restart,
    scrape,
    serving,
    status_of,
    succeeds,
    wait_until,
)
from tests.support.raw_clients import launch_holder

FRAMES = '[[pool]]\nname = "frames"\nkind = "host"\ncapacity = "8MiB"\n'
WORKER = protocol.Hello(pages=1)
HUGE = '"huge"\nkind = "host"\ncapacity = "4TiB"\nreserve = true'


class Installation:
    """A copy of the package and a configuration file, which a test changes under a daemon that runs from them."""

    def __init__(self, directory, address):
        self.directory, self.address = directory, address
        shutil.copytree(ROOT / "ipcmem", directory / "ipcmem")
        (directory / "c.toml").write_text(FRAMES)
        self.cli = functools.partial(cli, cwd=directory, env={"IPCMEM_ADDRESS": address, "CUDA_VISIBLE_DEVICES": ""})

    def edit(self, name, old, new):
        """Returns a function that undoes it."""
        text = (path := self.directory / name).read_text()
        assert old in text

        def write(text):
            path.write_text(text)
            Path(importlib.util.cache_from_source(path)).unlink(missing_ok=True)  # it knows the time only to a second

        write(text.replace(old, new))
        return lambda: write(text)


@pytest.fixture
def installed(tmp_path, address):
    found = Installation(tmp_path, address)
    env = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    with serving(address, "--config", "c.toml", server_may_die=True, cwd=tmp_path, env=env) as daemon:
        found.daemon, found.client = daemon, ipcmem.connect(address)
        found.client.store["kept"] = found.client.pool("frames").copy_from(pattern(1))
        yield found


def raise_the_protocol(installed):
    installed.edit("ipcmem/protocol.py", f"\nVERSION = {protocol.VERSION}", f"\nVERSION = {protocol.VERSION + 1}")


def test_an_upgrade_with_the_same_protocol_goes_on_serving_the_clients_that_are_connected(installed):
    installed.edit("ipcmem/__init__.py", ipcmem.__version__, "99.0")
    assert "ipcmem 99.0" in installed.cli("restart").stdout
    installed.client.store["new"] = installed.client.pool("host").copy_from(pattern(2, MiB))
    assert succeeds(in_a_child(read_stored, installed.address))


def test_a_new_protocol_is_refused_with_every_worker_named_and_no_command(installed):
    raise_the_protocol(installed)
    with contextlib.ExitStack() as links, observe(installed.address):
        for number in range(100):
            link = links.enter_context(contextlib.closing(installed.client._session.link.sibling(math.inf, WORKER)))
            link.announce()
            link.tell(protocol.Renamed(f"a worker with a long name, number {number}"))
            link.call(protocol.Ping())
        with pytest.raises(ipcmem.IpcMemError, match=f"101 connected worker.s. speak {protocol.VERSION}") as refusal:
            restart(installed)
    assert all(f"pid {os.getpid()} (a worker with a long name, number {n})" in str(refusal.value) for n in range(100))
    assert status_of(installed.address).restarts == 0


@pytest.mark.unaudited("it leaves a daemon of another protocol")
def test_a_new_protocol_that_takes_over_after_a_crash_keeps_everything(installed):
    held = installed.client.pool("frames").copy_from(pattern(2))
    raise_the_protocol(installed)
    kill_server(installed, await_next=False)
    code = "import ipcmem, sys; client = ipcmem.connect(sys.argv[1], timeout=60)\n"
    code += "print(client.pool('frames').stats().buffers, *client.store)"
    assert python(code, installed.address, cwd=installed.directory).stdout == "2 kept\n" and holds(held, 2)
    with pytest.raises(ipcmem.ProtocolError, match=f"{protocol.VERSION} and the other {protocol.VERSION + 1}"):
        installed.client.pools()


def test_a_release_or_a_configuration_that_cannot_take_over_is_refused_with_the_reason(installed):
    form = protocol.FORMAT
    installed.client.register_pool("vast", kind="host", capacity="4TiB")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        refusals = [
            ("ipcmem/protocol.py", f"FORMAT = {form}", "FORMAT = 99", f"ledger has format {form}, and this release"),
            ("ipcmem/server/memory/pools.py", "import copy", "import nothing", "No module named 'nothing'"),
            ("c.toml", "capacity", "capacty", "c.toml: pool 'frames': .* unknown field `capacty`"),
            ("c.toml", "8MiB", "9MiB", "exists with capacity 8 MiB.* a restart can change only"),
            ("c.toml", "[[pool]]", '[[pool]]\nname = "gpu"\n[[pool]]', "CUDA is unavailable"),
            ("c.toml", '"frames"\nkind = "host"\ncapacity = "8MiB"', HUGE, 'cannot reserve 4 TiB for "huge"'),
            ("c.toml", FRAMES, f"{FRAMES}[[pool]]\nname = {HUGE.replace('huge', 'vast')}", "cannot reserve 4 TiB"),
            ("c.toml", "[[pool]]", f'metrics = ":{taken.getsockname()[1]}"\n[[pool]]', "metrics"),
        ]
        for *change, reason in refusals:
            undo = installed.edit(*change)
            with pytest.raises(ipcmem.IpcMemError, match=f"the old server goes on: .*{reason}"):
                restart(installed)
            undo()
    assert status_of(installed.address).restarts == 0 and holds(installed.client.store["kept"], 1)


def test_a_restart_reads_the_file_again_and_a_crash_does_not(installed):
    pytest.importorskip("prometheus_client")
    client, port, path = installed.client, free_port(), Path(installed.address.removeprefix("ipc://"))
    more = 'ticket_ttl = 7\nreserve = true\n[[pool]]\nname = "added"\nkind = "host"\n'
    (installed.directory / "c.toml").write_text(f'allow_uid = [7]\nmetrics = ":{port}"\n{FRAMES}{more}')
    kill_server(installed)
    assert [pool.name for pool in client.pools()] == ["frames"] and path.stat().st_mode & 0o777 == 0o600

    installed.cli("restart")
    (installed.directory / "c.toml").write_text("nonsense")
    kill_server(installed)
    frames = next(pool for pool in status_of(installed.address).pools if pool.info.name == "frames")
    assert (frames.info.ticket_ttl, frames.stats.reserved, client.pool("frames").trim()) == (7, 8 * MiB, 0)
    assert client.pool("added").kind == "host" and path.stat().st_mode & 0o777 == 0o666
    assert holds(client.store["kept"], 1)
    assert wait_until(lambda: scrape(port))["ipcmem_restarts_total", frozenset()] == 3


def test_new_guests_can_enter_the_directory_and_a_pool_that_left_the_file_can_be_trimmed(tmp_path, short_path):
    (config := tmp_path / "c.toml").write_text(FRAMES + "reserve = true")
    with serving(address := f"{short_path}/run/ctl", "--config", config, server_may_die=True):
        config.write_text("allow_uid = [7]")
        cli("restart", "--address", address)
        assert os.stat(f"{short_path}/run").st_mode & 0o777 == 0o755
        assert ipcmem.connect(address).pool("frames").trim() == 8 * MiB


def test_the_address_cannot_change(tmp_path, address):
    (config := tmp_path / "c.toml").write_text(f'address = "{address}"')
    with launch_holder("", f"--config={config}") as holder:
        try:
            ipcmem.connect(address, timeout=PATIENCE)
            config.write_text(f'address = "{address}2"')
            done = cli("restart", "--address", address, check=False)
            assert (done.returncode, done.stdout) == (1, "") and done.stderr.startswith("ipcmem: cannot restart")
            assert "address cannot change" in done.stderr
        finally:
            holder.kill()


def test_a_configuration_from_a_pipe_stays_in_force(address):
    reader, writer = os.pipe()
    os.write(writer, f"allow_uid = [7]\n{FRAMES}".encode())
    os.close(writer)
    with open(reader), serving(address, "--config", f"/dev/fd/{reader}", server_may_die=True, pass_fds=[reader]):
        cli("restart", "--address", address)
        assert ipcmem.connect(address).pool("frames").capacity == 8 * MiB
        assert os.stat(address.removeprefix("ipc://")).st_mode & 0o777 == 0o666


@pytest.mark.unaudited("it ends its daemon")
def test_a_server_that_keeps_dying_ends_the_daemon(installed, short_path):
    held, waiting = installed.client.pool("frames").copy_from(pattern(1)), installed.client.queue()
    installed.edit("ipcmem/server/__main__.py", "import argparse", "import nothing")
    kill_server(installed, await_next=False)
    with pytest.raises(ipcmem.DaemonUnavailable):
        waiting.get(timeout=PATIENCE)
    assert installed.daemon.wait(PATIENCE) == 1 and not os.listdir(short_path) and holds(held, 1)
    assert "keeps dying, 5 times in a row" in installed.daemon.stderr.read()


def test_an_installation_that_is_mended_in_time_loses_nothing(installed):
    undo = installed.edit("ipcmem/server/__main__.py", "import argparse", "import nothing")
    kill_server(installed, await_next=False)
    while "exited with code 1" not in (line := installed.daemon.stderr.readline()):
        assert line
    os.kill(installed.daemon.pid, signal.SIGSTOP)
    undo()
    os.kill(installed.daemon.pid, signal.SIGCONT)
    assert holds(installed.client.store["kept"], 1)
