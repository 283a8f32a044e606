"""Who gets in: other users, and workers that share nothing with the daemon but its socket directory."""

import contextlib
import functools
import json
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import zmq

import ipcmem
from ipcmem import protocol
from ipcmem.client.transport.link import Link
from ipcmem.settings.address import Address
from tests.support import (
    OWN_FOLDER,
    PATIENCE,
    MiB,
    cli,
    dumps,
    finish,
    holds,
    pattern,
    receive,
    run,
    serving,
    wait_until,
)

GUEST, STRANGER, CLUB = 54321, 54322, 54323


@functools.cache
def can_switch_user():
    switch = f"import os; os.setgroups([{CLUB}]); os.setgid({GUEST}); os.setuid({STRANGER})"
    return os.geteuid() == 0 and run(sys.executable, "-c", switch, check=False).returncode == 0


@pytest.fixture
def root():
    if not can_switch_user():
        pytest.skip("needs root, to act as other users")


def _become(pipe, uid, gid, groups, function, arguments):
    # The interpreter's files may be closed to that user, so a rehearsal imports all that will be needed.
    with ipcmem.Daemon() as rehearsal:
        leave_and_fetch(rehearsal.address, "nothing")
    os.setgroups(groups)
    os.setgid(gid)
    os.setuid(uid)
    try:
        pipe.send(function(*arguments))
    except Exception as error:
        pipe.send(error)


@pytest.fixture
def as_user(root, children, short_path):
    """Calls a function in a process of that user's, and returns or raises what it did."""
    os.chmod(short_path, 0o755)

    def as_user(uid, function, *arguments, gid=None, groups=()):
        process, pipe = children.talk(_become, uid, gid or uid, groups, function, arguments)
        result = receive(pipe)
        finish(process)
        if isinstance(result, Exception):
            raise result
        return result

    return as_user


def leave_and_fetch(address, name):
    client = ipcmem.connect(address)
    client.store["from a guest"] = client.pool("host").copy_from(pattern(1))
    return holds(client.store.get(name, client.store["from a guest"]), 2)


def ask_control(address, token):
    """The control socket's answer to a request that would do harm."""
    with zmq.Context() as context, context.socket(zmq.DEALER) as dealer:
        dealer.connect(address)
        dealer.send(protocol.encode(protocol.Call(token, protocol.Stop())))
        assert dealer.poll(PATIENCE * 1000)
        return protocol.decode(dealer.recv(), protocol.reply_type(protocol.Stop))


def ask_door(address, message):
    Link(Address.parse(address), float("inf"), message)


def writable_sockets(address):
    place = Address.parse(address)
    assert os.path.exists(place.path) and os.path.exists(place.descriptor_path)
    return [path for path in (place.path, place.descriptor_path) if os.access(path, os.W_OK)]


def test_by_default_another_user_can_open_neither_socket(as_user, address):
    with serving(address, umask=0):
        assert as_user(STRANGER, writable_sockets, address) == []
        with pytest.raises(ipcmem.AccessDenied, match=f"uid {STRANGER} may not use"):
            as_user(STRANGER, ipcmem.connect, address)


def refusals(address, token, grant):
    attempts = [
        lambda: ipcmem.connect(address),
        lambda: ask_door(address, protocol.Hello(token)),
        lambda: ask_door(address, protocol.Fetch(grant)),
        lambda: ask_control(address, token),
        lambda: ask_control(address, b""),
    ]
    found = []
    for attempt in attempts:
        try:
            attempt()
        except ipcmem.AccessDenied as error:
            found.append(str(error))
    return found


@pytest.mark.parametrize("options", [(), ("--allow-uid", str(GUEST), "--allow-gid", str(CLUB))], ids=["none", "others"])
def test_a_user_who_is_not_admitted_is_refused_on_both_sockets_even_with_a_token(serve, as_user, address, options):
    serve(address, *options)
    place = Address.parse(address)
    for path in (place.path, place.descriptor_path):
        os.chmod(path, 0o666)  # so that it is the daemon that refuses, and not the file system
    client = ipcmem.connect(address)
    buffer, link = client.pool("host").copy_from(pattern(1)), client._session.link
    grant = link.call(protocol.GrantSegment(buffer._reference.place[1], False)).grant
    said = as_user(STRANGER, refusals, address, link.welcome.token, grant)
    assert len(said) == 5 and all(f"uid {STRANGER}" in text for text in said)
    assert "--allow-uid" in said[0]
    assert client.pool("host").stats().used == buffer.nbytes


@pytest.mark.parametrize(
    ("option", "value", "identity"),
    [("--allow-uid", GUEST, {}), ("--allow-gid", CLUB, {"gid": CLUB}), ("--allow-gid", CLUB, {"groups": [7, CLUB]})],
    ids=["uid", "primary group", "supplementary group"],
)
def test_an_admitted_user_shares_buffers_both_ways(as_user, short_path, option, value, identity):
    address = f"ipc://{short_path}/made/ctl"
    with serving(address, option, str(value), umask=0o022):
        client = ipcmem.connect(address)
        client.store["from the host"] = client.pool("host").copy_from(pattern(2))
        assert as_user(GUEST, leave_and_fetch, address, "from the host", **identity)
        assert holds(client.store.pop("from a guest"), 1)
        client.store.clear()
        wait_until(lambda: client.pool("host").stats().used == 0)


def test_a_guest_cannot_use_another_users_token(serve, as_user, address):
    serve(address, "--allow-uid", str(GUEST))
    client = ipcmem.connect(address)
    buffer, link = client.pool("host").empty(1), client._session.link
    grant = link.call(protocol.GrantSegment(buffer._reference.place[1], False)).grant
    said = as_user(GUEST, refusals, address, link.welcome.token, grant)
    assert said == [f"the daemon has not admitted this client (uid {GUEST})"] * 4


def load_and_look(data, runtime):
    os.environ["IPCMEM_TMPDIR"] = runtime
    buffer = pickle.loads(data)
    with pytest.raises(ipcmem.AccessDenied):
        buffer.numpy()


def test_a_pickle_gives_a_stranger_nothing(as_user, address, short_path):
    runtime = Path(short_path, "runtime")
    runtime.mkdir()
    os.chown(runtime, STRANGER, STRANGER)
    with serving(address, "--allow-uid", str(GUEST)):
        data = dumps(ipcmem.connect(address).pool("host").copy_from(pattern(3)))
        as_user(STRANGER, load_and_look, data, str(runtime))
        assert holds(pickle.loads(data), 3)


# The default directory


@pytest.fixture
def default_directory(short_path, monkeypatch):
    monkeypatch.setenv("IPCMEM_TMPDIR", short_path)
    return Path(short_path, OWN_FOLDER)


def test_the_default_directory_and_its_sockets_are_private_whatever_the_umask(default_directory):
    command = [sys.executable, "-m", "ipcmem", "serve"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, umask=0) as daemon:
        try:
            assert any("listening" in line for line in daemon.stderr)
            modes = {
                path.name: path.stat().st_mode & 0o777 for path in (default_directory, *default_directory.iterdir())
            }
        finally:
            daemon.kill()
    assert modes == {OWN_FOLDER: 0o700, "ctl": 0o600, "ctl.fd": 0o600}


def test_a_default_directory_left_open_is_made_private(default_directory):
    default_directory.mkdir()
    default_directory.chmod(0o777)
    assert Address.per_user().path == str(default_directory / "ctl")
    assert default_directory.stat().st_mode & 0o777 == 0o700


def assert_refused(directory, owner):
    with pytest.raises(ipcmem.AccessDenied, match=f"its owner is uid {owner}"):
        ipcmem.connect()
    for command in ("serve", "status"):
        done = cli(command, check=False)
        assert done.returncode == 1 and str(directory) in done.stderr and "Traceback" not in done.stderr
    assert not os.listdir(directory)


def test_a_default_directory_that_someone_else_owns_is_refused(root, default_directory):
    default_directory.mkdir()
    os.chown(default_directory, STRANGER, STRANGER)
    assert_refused(default_directory, STRANGER)


def test_a_link_in_place_of_the_default_directory_is_refused(default_directory):
    default_directory.with_name("elsewhere").mkdir()
    default_directory.symlink_to("elsewhere")
    assert_refused(default_directory, os.geteuid())


# Containers

NAMESPACES = ["pid", "ipc", "mnt", "net"]
UNSHARE = ["unshare", "--pid", "--ipc", "--mount", "--net", "--fork", "--kill-child", "--mount-proc"]
MOVE_DIRECTORY = 'mount --bind "$1" "$2" && mount -t tmpfs none "$1" && mount -t tmpfs none /dev/shm && shift 2 && "$@"'
WORKER = """
import multiprocessing.reduction, os, pickle, sys, ipcmem
buffer, queue, hidden = pickle.load(sys.stdin.buffer)
assert not os.listdir(hidden)
own = buffer.pool.empty(1 << 20)
own.numpy()[:4096] = buffer.numpy()
buffer.numpy()[:] = 7
with queue.claim():
    spaces = {name: os.readlink(f"/proc/self/ns/{name}") for name in os.listdir("/proc/self/ns") if "_" not in name}
    multiprocessing.reduction.dump((spaces, own[:4096]), sys.stdout.buffer)
    sys.stdout.flush()
    sys.stdin.read()
"""


@functools.cache
def unshare():
    """The command that works here, as root or in a user namespace; or None."""
    for command in (UNSHARE, [*UNSHARE, "--map-root-user"]) if shutil.which("unshare") else ():
        if run(*command, "mount", "-t", "tmpfs", "none", "/dev/shm", check=False).returncode == 0:
            return command
    return None


@pytest.fixture
def container(daemon, short_path):
    """Starts a program in new namespaces, where the socket directory has another path and no longer its own."""
    if unshare() is None:
        pytest.skip("needs `unshare` and the right to make namespaces")
    directory = os.path.dirname(Address.parse(daemon.address).path)

    def start(*arguments):
        command = [*unshare(), "sh", "-c", MOVE_DIRECTORY, "sh", directory, short_path, sys.executable, *arguments]
        env = {**os.environ, "IPCMEM_ADDRESS": f"ipc://{short_path}/ctl"}
        process = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=env))
        stack.callback(process.kill)
        return process

    with contextlib.ExitStack() as stack:
        yield start


def holders(address):
    return json.loads(cli("ls", "--json", "--address", address).stdout)["holders"]


def test_a_worker_in_a_container_shares_is_listed_and_is_reaped(container, daemon, client, host):
    buffer, queue, worker = host.copy_from(pattern(4)), client.queue(), container("-c", WORKER)
    queue.put("claimed")
    worker.stdin.write(dumps((buffer, queue, os.path.dirname(Address.parse(daemon.address).path))))
    worker.stdin.flush()
    spaces, answer = pickle.load(worker.stdout)
    assert all(spaces[name] != os.readlink(f"/proc/self/ns/{name}") for name in NAMESPACES)
    assert holds(answer, 4) and (buffer.numpy() == 7).all()
    del answer

    (holder,) = [holder for holder in holders(daemon.address) if holder["bytes"] >= MiB]
    assert os.readlink(f"/proc/{holder['pid']}/ns/pid") == spaces["pid"]  # its pid here, not the one it knows
    inside = container("-m", "ipcmem", "ls").communicate(timeout=PATIENCE)[0]
    assert str(holder["pid"]) in inside.decode().split()

    assert queue.empty()
    worker.kill()
    assert queue.get(timeout=PATIENCE) == "claimed"
    wait_until(lambda: host.stats().used == buffer.nbytes)


HOLD = "import ipcmem, sys; held = ipcmem.connect(sys.argv[1]).pool('host').empty(1 << 20); print(flush=True); input()"


def test_a_daemon_in_a_container_reaps_a_worker_that_it_cannot_see(container):
    address = f"ipc://{os.environ['IPCMEM_TMPDIR']}/contained"
    container("-m", "ipcmem", "serve", "--address", address)
    pool = ipcmem.connect(address, timeout=PATIENCE).pool("host")
    command = [sys.executable, "-c", HOLD, address]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as worker:
        assert worker.stdout.readline()
        (holder,) = holders(address)
        assert (holder["pid"], holder["bytes"]) == (None, MiB)
        worker.kill()
    wait_until(lambda: pool.stats().used == 0)
