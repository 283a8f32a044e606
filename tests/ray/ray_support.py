"""The fixtures of the tests in ray_*.py, which test_ray.py runs in a network namespace. Ray's workers import it too."""

import contextlib
import os
import signal
import time
import uuid
from pathlib import Path

import pytest
import ray

import ipcmem
import ipcmem.ray
from ipcmem.client.objects import crossing
from ipcmem.ray._actors import Call
from ipcmem.ray._agent import agent_of
from tests.support import PATIENCE, is_running, wait_until
from tests.support.audit import assert_nothing_leaked


def get(reference):
    return ray.get(reference, timeout=PATIENCE)


def run(actor, function, *arguments):
    return get(actor.run.remote(function, *arguments))


def node_id(nodes, name):
    return nodes.nodes[name].node_id


def client_of(nodes, name):
    return ipcmem.connect(nodes.address(name), timeout=PATIENCE)


def used(nodes, name, pool="host"):
    return client_of(nodes, name).pool(pool).stats().used


def inside(actor, function):
    """Calls the function with the instance of one of ipcmem's own actors."""
    return Call(actor, "__ray_call__", function).result(time.monotonic() + PATIENCE)


def in_agent(nodes, name, function, *arguments):
    return inside(agent_of(node_id(nodes, name)), lambda _agent: function(*arguments))


def kill_process(pid):
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not is_running(pid))


def _watch_writes(log, gate):
    """In an agent. It logs each chunk that arrives, and holds all but the first while the gate's file exists."""
    write = vars(crossing).setdefault("plain_write", crossing.Arrival.write)

    def watched(arrival, chunk, arrays):
        is_first = not log.exists()
        with log.open("a") as file:
            print(sum(array.size for array in arrays), file=file)
        while not is_first and gate.exists():
            time.sleep(0.01)
        write(arrival, chunk, arrays)

    crossing.Arrival.write = watched


class Wire:
    """What arrives at a node from others. With `held`, a transfer stops half-way until the block ends."""

    def __init__(self, nodes, name, held=False):
        self.log, self.gate = (Path.home() / uuid.uuid4().hex for _ in range(2))
        if held:
            self.gate.touch()
        in_agent(nodes, name, _watch_writes, self.log, self.gate)

    def chunks(self):
        return [int(line) for line in self.log.read_text().split()] if self.log.exists() else []

    def await_middle(self):
        wait_until(lambda: len(self.chunks()) > 1)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.gate.unlink(missing_ok=True)


@pytest.fixture(scope="session")
def cluster(private_runtime_directory, request):
    from two_nodes import Nodes

    # Ray's reports and monitors would take a good part of a small machine.
    os.environ.update(RAY_enable_metrics_collection="0", RAY_task_events_report_interval_ms="0")
    os.environ.update(RAY_worker_niceness="0")  # or the other tests would starve its workers
    gpus = int(request.config.getoption("--require-gpu"))
    with Nodes(gpus=gpus, no_monitor=True, include_log_monitor=False) as nodes:
        ray.init(log_to_driver=False)
        ipcmem.ray.register()
        yield nodes


@pytest.fixture
def nodes(cluster):
    """Each test must leave nothing in any pool of any daemon, once the stored values are deleted."""
    yield cluster
    for name in set(cluster.nodes) - {"a", "b"}:
        cluster.kill(name)
    clients = []
    for name in ("a", "b"):
        with contextlib.suppress(ipcmem.DaemonUnavailable):
            clients.append(ipcmem.connect(cluster.address(name), timeout=0))
    for client in clients:
        client.store.clear()
    for client in clients:
        assert_nothing_leaked(client)


@pytest.fixture(scope="session")
def actor_on(cluster):
    """Starts an actor on a node. Its class travels by value, so the transport is registered by the driver alone."""

    @ray.remote(num_cpus=0)
    class Worker:
        def __init__(self):
            self.kept = {}

        @ray.method(tensor_transport="ipcmem")
        def make(self, function, *arguments):
            return function(*arguments)

        def run(self, function, *arguments):
            return function(*arguments)

        def keep(self, name, value):
            self.kept[name] = value

        def take(self, name, function):
            return function(self.kept.pop(name))

    return lambda name, **options: Worker.options(resources={name: 1}, **options).remote()


@pytest.fixture(scope="session")
def workers(actor_on):
    """They live through all the tests, since importing torch takes each some seconds."""
    return {name: actor_on(name[0]) for name in ("a1", "a2", "b1", "b2")}
