"""ipcmem.ray. Ray itself starts only in a network namespace that has nothing but loopback, where ray_*.py run."""

import importlib.util
import os
import pickle
import sys
import threading

import pytest
import two_nodes

import ipcmem
from tests.support import ROOT, MiB, kill, linger, python, receive, wait_until, write_counter

gpu = pytest.mark.gpu


def need(*modules):
    for module in modules:
        if importlib.util.find_spec(module) is None:
            pytest.skip(f"needs {module}")


def isolated(*arguments):
    need("ray", "torch")
    if why := two_nodes.why_no_namespace():
        pytest.skip(why)
    done = two_nodes.run_isolated([sys.executable, *arguments], capture_output=True, text=True, timeout=540, cwd=ROOT)
    assert done.returncode == 0, f"{done.stdout}\n{done.stderr}"
    return done.stdout


@pytest.mark.timeout(560)
@pytest.mark.parametrize("files", ["results broadcasts", pytest.param("gpu", marks=gpu)])
def test_on_real_ray(files, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    options = ["-q", "-p", "tests.ray.ray_support", "--show-capture=no", *["--require-gpu"] * (files == "gpu")]
    summary = isolated("-m", "pytest", *options, *(f"tests/ray/ray_{name}.py" for name in files.split()))
    assert " passed" in summary and " skipped" not in summary


def test_ray_is_not_started_outside_such_a_namespace():
    with pytest.raises(RuntimeError, match="through run_isolated"):
        two_nodes.Nodes()


def test_without_ray_the_import_names_the_extra_and_nothing_else_changes(daemon):
    code = """
import sys
sys.modules["ray"] = None
import ipcmem
try:
    import ipcmem.ray
except ImportError as error:
    print(error, ipcmem.connect(sys.argv[1]).pool("host").zeros(3).numpy(), hasattr(ipcmem, "ray"))
"""
    assert (
        python(code, daemon.address).stdout == 'ipcmem.ray needs Ray: run `pip install "ipcmem[ray]"` [0 0 0] False\n'
    )


def test_broadcast_does_not_start_ray_by_itself():
    module = pytest.importorskip("ipcmem.ray")
    with pytest.raises(RuntimeError, match=r"call ray\.init\(\)"):
        module.broadcast("name", 1)


# The transport's class, driven as Ray drives it, in plain processes.


@pytest.fixture
def transport(daemon, monkeypatch, torch):
    monkeypatch.setenv("IPCMEM_ADDRESS", daemon.address)
    return pytest.importorskip("ipcmem.ray._transport").Transport()


def remove(name):
    return lambda patch, ray: patch.delattr(ray.experimental, name)


def change(name, value):
    return lambda patch, ray: patch.setattr(ray.experimental.TensorTransportManager, name, value, raising=False)


@pytest.mark.parametrize(
    ("differ", "words"),
    [
        (remove("register_tensor_transport"), "cannot import name 'register_tensor_transport'"),
        (lambda patch, ray: patch.setattr(ray.experimental, "register_tensor_transport", lambda name, cls: 0), "takes"),
        (change("garbage_collect", lambda self, obj_id: None), r"garbage_collect takes \(self, obj_id\)"),
        (change("__abstractmethods__", frozenset({"warm_up"})), "must also have warm_up"),
    ],
)
def test_a_ray_whose_interface_differs_is_refused(transport, monkeypatch, differ, words):
    import ray

    import ipcmem.ray

    ipcmem.ray.register()
    differ(monkeypatch, ray)
    with pytest.raises(RuntimeError, match=rf"interface of Ray {ray.__version__} .*{words}.*pip install"):
        ipcmem.ray.register()


def send(pipe, address):
    import torch

    from ipcmem.ray._transport import Transport

    os.environ["IPCMEM_ADDRESS"] = address
    transport, tensors = Transport(), [torch.arange(MiB // 8), torch.tensor(5)]
    results = [transport.extract_tensor_transport_metadata(name, tensors) for name in ("first", "second", "second")]
    pipe.send(pickle.dumps(results))
    transport.garbage_collect(receive(pipe), results[0], tensors)
    linger()


def test_a_result_serves_many_receivers_until_it_is_collected_or_its_sender_dies(transport, children, host, torch):
    from ray.exceptions import RayError

    def recv(result):
        return transport.recv_multiple_tensors("", result, transport.get_communicator_metadata(None, None))

    sender, pipe = children.talk(send, os.environ["IPCMEM_ADDRESS"])
    first, second, again = pickle.loads(receive(pipe))
    assert again == second and host.stats().used == 2 * MiB
    assert not recv(first)[0].zero_().any() and not recv(first)[1].zero_()  # each receiver's own
    assert recv(first)[0].equal(torch.arange(MiB // 8)) and recv(first)[1] == 5
    for result, end, left in ((first, lambda: pipe.send("first"), MiB), (second, lambda: kill(sender), 0)):
        end()
        wait_until(lambda left=left: host.stats().used == left)
        with pytest.raises(RayError, match="gone"):
            recv(result)[0]


def test_an_abort_ends_the_wait_of_that_transfer_alone(transport, client, host, torch):
    from ray.exceptions import RayError

    from ipcmem.protocol import GrantCounter

    session, buffer = client._session, host.zeros(MiB)
    tensor, counter = buffer.torch(), session.link.call(GrantCounter())
    buffer._reference.add_fences((write_counter(session, counter, 1, 0),))
    result = transport.extract_tensor_transport_metadata("id", [tensor])
    aborted, other = (transport.get_communicator_metadata(None, None) for _ in range(2))
    threading.Timer(0.2, transport.abort_transport, ("id", aborted)).start()
    with pytest.raises(RayError, match="called the transfer off"):
        transport.recv_multiple_tensors("id", result, aborted)[0]
    write_counter(session, counter, 1, 1)
    assert ipcmem.buffer_of(transport.recv_multiple_tensors("id", result, other)[0]).ptr == buffer.ptr
    transport.garbage_collect("id", result, [tensor])
