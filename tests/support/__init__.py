"""What tests, and the processes that they start, have in common."""

import asyncio
import contextlib
import json
import multiprocessing
import os
import resource
import signal
import socket
import subprocess
import sys
import time
import traceback
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import numpy as np

import ipcmem
from ipcmem import DaemonUnavailable, PoolExhausted
from ipcmem.protocol import COUNTER_BYTES, GetStatus, Hello
from ipcmem.settings.address import Address
from ipcmem.settings.checks import is_built_in
from ipcmem.settings.sizes import GiB, KiB, MiB
from tests.support.audit import audited

__all__ = ["GiB", "KiB", "MiB"]

ROOT = Path(__file__).parents[2]
OWN_FOLDER = f"ipcmem-{os.geteuid()}"  # in $IPCMEM_TMPDIR
PATIENCE = 60  # seconds; no test depends on anything being faster
spawn = multiprocessing.get_context("spawn")
# A process that has inherited nothing from the test. Where CUDA could tell the difference, it is a whole new one.
FRESH = "spawn" if os.path.exists("/dev/nvidiactl") else "forkserver"
PRELOADED = ["pytest", "numpy", "ipcmem.client", "ipcmem.daemon.launch"]
multiprocessing.get_context("forkserver").set_forkserver_preload(PRELOADED)


def wait_until(condition, seconds=PATIENCE):
    """It looks ever more rarely, since a look may take the core that the awaited process needs."""
    started = time.monotonic()
    while not (result := condition()):
        waited = time.monotonic() - started
        assert waited < seconds, "the condition never came true"
        time.sleep(min(0.005 + waited / 8, 0.1))
    return result


def dumps(obj, protocol=None):
    """As multiprocessing pickles it, so with a ticket for each buffer."""
    return bytes(ForkingPickler.dumps(obj, protocol))


def pattern(seed, size=4 * KiB):
    return np.random.default_rng(seed).integers(0, 256, size, dtype=np.uint8)


def holds(buffer, seed):
    return np.array_equal(buffer.copy_to_host(), pattern(seed, buffer.nbytes))


def churn(pool, size=4 * KiB, count=80):
    """Overwrites whichever blocks of that size are free, as a premature free would let anyone do."""
    return [pool.zeros(size) for _ in range(count)]


def fill(allocate):
    """Calls it with 0, 1, 2 and so on until its pool is full, and returns the buffers."""
    held = []
    with contextlib.suppress(PoolExhausted):
        while True:
            held.append(allocate(len(held)))
    return held


def start_lending(pool, size):
    """Makes sizes vary until smaller ones borrow, and leaves an empty pool with at least two blocks of that size."""
    for sixteenths in range(16, 7, -1):
        pool.empty(size * sixteenths // 16)
    pair = [pool.empty(size), pool.empty(size)]
    del pair
    from ipcmem.client.memory.base_pool import take_from

    assert take_from(pool, size // 4), "a size that has no block of its own found none to borrow"


def receive(connection):
    assert connection.poll(PATIENCE), "the other process said nothing"
    return connection.recv()


def linger():
    time.sleep(2 * PATIENCE)


def hold(pipe, pool):
    pipe.send((kept := pool.empty(MiB)).nbytes)
    linger()
    return kept


def read_stored(address):
    assert holds(ipcmem.connect(address, timeout=PATIENCE).store["kept"], 1)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def is_stopped(pid):
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "T"


def suspend(pid):
    os.kill(pid, signal.SIGSTOP)
    wait_until(lambda: is_stopped(pid))


def descriptors(pid="self"):
    return len(os.listdir(f"/proc/{pid}/fd"))


def use_up_descriptors(spare=0):
    """Returns a function that gives them back. For a process of a test's own, since it lowers the limit."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    taken = []
    with contextlib.suppress(OSError):
        while True:
            taken.append(os.open(os.devnull, os.O_RDONLY))
    for _ in range(spare):
        os.close(taken.pop())
    return lambda: [os.close(fd) for fd in taken]


class Loads:
    """Its pickle calls a function."""

    def __init__(self, *call):
        self.call = call

    def __reduce__(self):
        return self.call[0], self.call[1:]


def claim_one(q):
    with q.claim(0) as item:
        return item


TAKERS = {"get": lambda q: q.get_nowait(), "aget": lambda q: asyncio.run(q.aget(0)), "claim": claim_one}


def fail(source, times=1):
    for _ in range(times):
        with contextlib.suppress(OSError), source.claim(PATIENCE):
            raise OSError


def failing(client, *items, **settings):
    """A queue in which those have failed."""
    jobs = client.queue(max_deliveries=1, **settings)
    for item in items:
        jobs.put(item, timeout=PATIENCE)
        fail(jobs)
    return jobs


def write_counter(session, index, promised, reached):
    """Plays the GPU's part. Returns the fence for `promised`."""
    for word, value in ((1, promised), (0, reached)):
        os.pwrite(session.link.ledger_fd, value.to_bytes(8, sys.byteorder), index * COUNTER_BYTES + 8 * word)
    return index << 46 | promised


def settled_stats(reader):
    """Once a process has used the GPU, its claims end only with a fence."""
    wait_until(lambda: not reader._channel.session.collect() and not reader._channel.session.draining)
    return reader.stats()


def open_files(pid="self"):
    paths = []
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):  # closed since the listing
            paths.append(os.readlink(link))
    return paths


def using_build(directory, **env):
    """The environment for a process that uses the build of ipcmem in that directory, and the tests from here."""
    path = [directory, ROOT, *filter(None, [os.environ.get("PYTHONPATH")])]
    return {"PYTHONPATH": os.pathsep.join(map(str, path)), **env}


def python(code, *arguments, flags=(), env=None, check=True, **options):
    """Runs a program that has nothing in common with this one."""
    return run(sys.executable, *flags, "-c", code, *arguments, env=env, check=check, **options)


def cli(*arguments, check=True, **options):
    return run(sys.executable, "-m", "ipcmem", *arguments, check=check, **options)


def ask(address, request):
    """Without becoming a client, and in much less time than a command takes to start."""
    from ipcmem.client.transport.link import Link

    with contextlib.closing(Link(Address.parse(address), time.monotonic() + PATIENCE, Hello())) as link:
        return link.call(request)


def status_of(address):
    return ask(address, GetStatus())


def pid_at(*arguments, **options):
    return json.loads(cli("status", "--json", *arguments, **options).stdout)["pid"]


def stop_all_under(directory):
    """The user's own daemons, for whom that is $IPCMEM_TMPDIR."""
    for path in list(Path(directory).glob("ipcmem*/*.fd")):
        with contextlib.suppress(DaemonUnavailable):
            pid = status_of(str(path).removesuffix(".fd")).pid
            os.kill(pid, signal.SIGTERM)
            wait_until(lambda pid=pid: not is_running(pid))


def restart(daemon):
    from ipcmem.client.transport.dialing import ask_for_restart

    assert not ask_for_restart(Address.parse(daemon.address), False, time.monotonic() + PATIENCE).trouble


def server_of(daemon):
    return status_of(daemon.address).server_pid


def journal_files(daemon):
    found = []
    for link in Path(f"/proc/{daemon.pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):  # closed since the listing
            found += [link] * ("ipcmem-journal" in os.readlink(link))
    return found


def journal_bytes(daemon):
    return sum(file.stat().st_size for file in journal_files(daemon))


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def scrape(port):
    """The metrics by name and labels, or none if nothing listens yet."""
    import urllib.request

    from prometheus_client.parser import text_string_to_metric_families as parse

    try:
        text = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://127.0.0.1:{port}").read()
    except OSError:
        return {}
    return {(s.name, frozenset(s.labels.items())): s.value for family in parse(text.decode()) for s in family.samples}


def kill_server(daemon, number=signal.SIGKILL, *, await_next=True):
    """A call that needs the server gives up on a slow start if it may not block, so by default there is one again."""
    os.kill(pid := server_of(daemon), number)
    wait_until(lambda: not is_running(pid))
    assert not await_next or server_of(daemon) != pid


@contextlib.contextmanager
def gap(daemon):
    """The server is dead, and the holder starts no other until the block ends. What follows must be able to wait."""
    pid = server_of(daemon)
    suspend(daemon.pid)
    try:
        os.kill(pid, signal.SIGKILL)
        wait_until(lambda: not is_running(pid))
        yield
    finally:
        os.kill(daemon.pid, signal.SIGCONT)


def run(*command, env=None, check=True, **options):
    options = {"text": True, "timeout": 100, **options}
    env = {**os.environ, **(env or {})}
    done = subprocess.run([str(part) for part in command], capture_output=True, env=env, **options)
    assert not check or done.returncode == 0, f"{done.stdout}\n{done.stderr}"
    return done


class Children:
    """Starts processes for one test, and ends those that are left."""

    def __init__(self):
        self.started = []

    def start(self, target, *arguments, method=FRESH):
        process = multiprocessing.get_context(method).Process(target=target, args=arguments)
        process.start()
        self.started.append(process)
        return process

    def talk(self, target, *arguments, method=FRESH):
        """The target gets one end of a pipe as its first argument."""
        ours, theirs = multiprocessing.Pipe()
        process = self.start(target, theirs, *arguments, method=method)
        theirs.close()
        return process, ours

    def end(self):
        for process in self.started:
            process.kill()
            process.join()
            process.close()
        self.started.clear()


def in_a_child(function, *arguments):
    """Forks, and returns the pid. The child never gets back to its caller, where it would run the remaining tests."""
    if child := os.fork():
        return child
    try:
        function(*arguments)
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def succeeds(child):
    return os.waitpid(child, 0)[1] == 0


def finish(process, seconds=PATIENCE):
    process.join(seconds)
    assert process.exitcode == 0


def kill(process):
    process.kill()
    process.join()


def registered(client):
    return [pool for pool in client.pools() if not is_built_in(pool.name)]


@contextlib.contextmanager
def serving(address, *options, server_may_die=False, **popen):
    """It is audited as the block ends. A test whose variables still hold something by then uses the `serve` fixture."""
    command = [sys.executable, "-m", "ipcmem", "serve", "--address", address, *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **popen) as process:
        try:
            while "listening" not in (line := process.stderr.readline()):
                assert line, "the daemon did not start"
            process.address = address
            with audited(address, server_may_die=server_may_die):
                yield process
        finally:
            process.kill()
