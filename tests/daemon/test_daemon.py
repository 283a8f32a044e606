"""Starting, finding and stopping daemons."""

import json
import os
import pickle
import signal
import socket
import subprocess
import sys
import uuid
from pathlib import Path

import pytest
import zmq

import ipcmem
from ipcmem import protocol
from tests.support import (
    OWN_FOLDER,
    MiB,
    cli,
    holds,
    is_running,
    pattern,
    pid_at,
    python,
    server_of,
    serving,
    status_of,
    wait_until,
)


def test_serve_registers_its_pools_and_status_shows_them(serve, address):
    identity = uuid.uuid4()
    pools = [
        "--pool",
        f"name=[bold]frames,kind=host,capacity=8MiB,uuid={identity}",
        "--pool",
        "name=b,kind=host",
    ]
    daemon = serve(address, *pools)
    buffer = ipcmem.connect(address).pool(identity).empty(MiB)
    status = json.loads(cli("status", "--json", env={"IPCMEM_ADDRESS": address}).stdout)
    assert (status["pid"], status["clients"], len(status["pools"])) == (daemon.pid, 1, 2)
    expected = {"name": "[bold]frames", "uuid": str(identity), "capacity": 8 * MiB, "used": buffer.nbytes}
    assert expected.items() <= status["pools"][0].items()
    assert "[bold]frames" in cli("status", "--address", address).stdout


@pytest.mark.parametrize("how", ["SIGTERM", "SIGINT", "SIGHUP", "stop"])
@pytest.mark.unaudited("it ends its daemon")
def test_the_daemon_stops_cleanly(address, short_path, how):
    with serving(address, preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL)) as daemon:
        buffer = ipcmem.connect(address).pool("host").copy_from(pattern(1))
        if how == "stop":
            assert "stopped" in cli("stop", "--address", address).stdout
        else:
            daemon.send_signal(getattr(signal, how))
        assert daemon.wait(60) == 0
        assert "Traceback" not in daemon.stderr.read()
    assert not os.listdir(short_path) and holds(buffer, 1)


def test_a_second_daemon_refuses_a_live_address(address):
    with serving(address) as first:
        second = cli("serve", "--address", address, check=False)
        assert second.returncode == 1 and "already listening" in second.stderr
        assert pid_at("--address", address) == first.pid


@pytest.mark.parametrize("name", ["ctl", "ctl.fd"])
@pytest.mark.parametrize("what", ["file", "link", "listener"])
def test_anything_else_at_the_path_is_left_alone(address, short_path, name, what):
    path = Path(short_path, name)
    with socket.socket(socket.AF_UNIX) as listener:
        if what == "file":
            path.write_text("precious")
        elif what == "link":
            path.symlink_to("elsewhere")
        else:
            listener.bind(str(path))
            listener.listen()
        before = path.lstat()
        done = cli("serve", "--address", address, check=False)
    assert done.returncode == 1 and str(path) in done.stderr
    assert os.listdir(short_path) == [name] and path.lstat()[:7] == before[:7]


@pytest.mark.unaudited("it ends its daemon")
def test_a_successor_replaces_the_leftover_sockets_and_old_pickles_are_stale(address):
    options = "--pool", f"name=frames,kind=host,capacity=4KiB,uuid={uuid.uuid4()}"
    with serving(address, *options):
        old = ipcmem.connect(address)
        code = "import ipcmem, pickle, sys; client = ipcmem.connect(sys.argv[1])\n"
        code += "pickle.dump(client.share(client.pool('frames').zeros(4096)), sys.stdout.buffer)"
        ticket = python(code, address, text=False).stdout
    with serving(address, *options):
        new = ipcmem.connect(address)
        buffer = new.pool("frames").copy_from(pattern(2))
        assert new is not old
        with pytest.raises(ipcmem.DaemonUnavailable):
            old.pools()
        with pytest.raises(ipcmem.StaleBuffer):
            pickle.loads(ticket).numpy()
        look = python(
            "import pickle, sys; pickle.load(sys.stdin.buffer).numpy()", input=ticket, text=False, check=False
        )
        assert b"StaleBuffer" in look.stderr
        assert holds(buffer, 2)


def test_connect_waits_for_a_daemon_that_is_starting(address):
    with subprocess.Popen([sys.executable, "-m", "ipcmem", "serve", "--address", address]) as daemon:
        try:
            assert ipcmem.connect(address, timeout=60).pools() == []
        finally:
            daemon.terminate()


def test_an_explicit_address_never_starts_a_daemon(address, short_path, monkeypatch):
    with pytest.raises(ipcmem.DaemonUnavailable, match=f"no daemon is listening at {address}"):
        ipcmem.connect(address, timeout=0.1)
    monkeypatch.setenv("IPCMEM_ADDRESS", address)
    with pytest.raises(ConnectionError):
        ipcmem.connect(timeout=0)
    assert not os.listdir(short_path)


def test_connect_gives_up_on_a_daemon_that_does_not_answer(own_daemon):
    os.kill(server := server_of(own_daemon), signal.SIGSTOP)
    try:
        with pytest.raises(ipcmem.DaemonUnavailable, match="did not answer"):
            ipcmem.connect(own_daemon.address, timeout=0.1)
    finally:
        os.kill(server, signal.SIGCONT)


@pytest.mark.parametrize("bad", ["tcp://127.0.0.1:1", "", "ipc://", "ipc://@abstract", "/tmp/", "/" + "x" * 200, 5])
def test_a_bad_address_is_named(bad):
    with pytest.raises((ValueError, TypeError), match="address") as caught:
        ipcmem.connect(bad)
    assert repr(bad) in str(caught.value)


def test_one_client_serves_every_path_to_a_daemon(short_path, own_daemon):
    os.symlink(os.path.dirname(own_daemon.address.removeprefix("ipc://")), f"{short_path}/alias")
    assert ipcmem.connect(Path(short_path, "alias/ctl")) is ipcmem.connect(own_daemon.address)


USE_OWN = "import ipcmem, pickle, sys; print(ipcmem.connect().pool('host').uuid)"


def test_racing_programs_start_one_daemon_that_keeps_none_of_their_pipes(short_path):
    env = {**os.environ, "IPCMEM_TMPDIR": short_path, "CUDA_VISIBLE_DEVICES": "3"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    programs = [subprocess.Popen([sys.executable, "-c", USE_OWN], env=env, **pipes) for _ in range(3)]
    try:
        outputs = {program.communicate(timeout=60) for program in programs}
        assert len(outputs) == 1 and {program.returncode for program in programs} == {0}
        pid = pid_at(env=env)
        assert b"CUDA_VISIBLE_DEVICES" not in Path(f"/proc/{pid}/environ").read_bytes()
        assert Path(short_path, OWN_FOLDER).stat().st_mode & 0o777 == 0o700
    finally:
        cli("stop", env=env)
    wait_until(lambda: not is_running(pid))


def test_the_users_daemon_stops_once_it_is_empty_and_unused(short_path):
    env = {"IPCMEM_TMPDIR": short_path}
    code = """
import pickle, sys, ipcmem, ipcmem.daemon.launch
ipcmem.daemon.launch.IDLE_SECONDS = 1
client = ipcmem.connect()
pickle.dump(client.share(client.pool("host").copy_from(b"kept")), sys.stdout.buffer)
"""
    ticket = python(code, env=env, text=False).stdout
    pid = pid_at(env=env)
    late = "import pickle, sys, time; time.sleep(2.5); print(pickle.load(sys.stdin.buffer).numpy().tobytes())"
    assert python(late, input=ticket, text=False).stdout == b"b'kept'\n"
    wait_until(lambda: not is_running(pid))


def test_a_private_daemon_ends_with_its_block_or_its_owner():
    with ipcmem.Daemon() as daemon:
        assert is_running(daemon.pid)
    assert not is_running(daemon.pid)
    code = "import ipcmem, os; d = ipcmem.Daemon(); print(d.pid, d.address, flush=True); os.kill(os.getpid(), 9)"
    pid, address = python(code, check=False).stdout.split()
    wait_until(lambda: not is_running(int(pid)))
    for gone in (address, daemon.address):
        assert not os.path.exists(os.path.dirname(gone.removeprefix("ipc://")))


def test_another_protocol_version_is_refused_clearly(daemon):
    code = """
import sys, ipcmem, ipcmem.protocol as protocol
protocol.VERSION = 999
ipcmem.connect(sys.argv[1])
"""
    error = python(code, daemon.address, check=False).stderr
    assert f"ProtocolError: this side speaks ipcmem protocol 999 and the other {protocol.VERSION}" in error


def test_the_control_socket_is_zeromq_and_serves_only_admitted_clients(daemon):
    with zmq.Context() as context, context.socket(zmq.DEALER) as dealer:
        dealer.connect(daemon.address)
        dealer.send(protocol.encode(protocol.Call(b"made up", protocol.Stop())))
        assert dealer.poll(60_000)
        with pytest.raises(ipcmem.AccessDenied):
            protocol.decode(dealer.recv(), protocol.Failure)
    assert is_running(daemon.pid)


@pytest.mark.parametrize(
    ("arguments", "code", "said"),
    [
        (["serve", "--pool", "kind=host"], 2, "missing required field `name`"),
        (["serve", "--pool", "name=a,size=1GiB"], 2, "unknown field `size`"),
        (["serve", "--pool", "name=a,kind=host,capacity=big"], 2, "capacity 'big'"),
        (["serve", "--pool", "name=a,kind=host,ticket_ttl=soon"], 2, "ticket_ttl 'soon'"),
        (
            ["serve", "--pool", "name=a,kind=host,capacity=1M", "--pool", "name=a,capacity=2M"],
            2,
            "exists with",
        ),
        (["serve", "--pool", "name=a,kind=device"], 1, "CUDA is unavailable"),
        (["serve", "--address", "tcp://127.0.0.1:1"], 2, "does not name a socket file"),
        (["serve", "--pool", "name=a"], 1, 'Pool "a" has the default kind'),
        (["demo", "--memory", "cpu"], 2, "--memory must be"),
        (["status"], 1, "no daemon is listening"),
        (["restart"], 1, "no daemon is listening"),
        (["stop"], 1, "no daemon is listening"),
        (["gc", "--older-than", "10"], 2, "not an age"),
    ],
)
def test_a_mistake_gets_a_message_and_no_traceback(address, short_path, arguments, code, said):
    done = cli(*arguments, check=False, env={"IPCMEM_ADDRESS": address, "CUDA_VISIBLE_DEVICES": ""})
    assert (done.returncode, done.stdout) == (code, "")
    assert said in done.stderr and "Traceback" not in done.stderr
    assert not os.listdir(short_path)


@pytest.mark.parametrize("arguments", [["-h"], ["gc", "-h"]])
def test_the_short_flag_for_help(arguments):
    assert cli(*arguments).stdout.startswith("Usage: ipcmem")


def test_the_demo_runs_on_host_memory_without_a_gpu():
    output = cli("demo", "--frames", "20", env={"CUDA_VISIBLE_DEVICES": ""}).stdout
    assert "memory    host" in output and "220 of 220 frames right" in output


def test_ctrl_c_ends_the_demo_quietly(short_path):
    command, env = [sys.executable, "-m", "ipcmem", "demo", "--frames", "999999999"], {"TMPDIR": short_path}
    options = {"stderr": subprocess.PIPE, "text": True, "process_group": 0, "env": os.environ | env}
    with subprocess.Popen([*command, "--memory", "host"], **options) as demo:
        try:
            (path,) = wait_until(lambda: list(Path(short_path).glob("*/ctl.fd")))
            wait_until(lambda: status_of(str(path.with_suffix(""))).clients == 4)
            os.killpg(demo.pid, signal.SIGINT)
            assert "Traceback" not in demo.communicate(timeout=60)[1] and demo.returncode == 130
        finally:
            demo.kill()


@pytest.mark.gpu
def test_the_demo_runs_on_device_memory_with_one():
    output = cli("demo", "--frames", "20").stdout
    assert "memory    device" in output and "220 of 220 frames right" in output
