import contextlib
import functools
import gc
import pickle
import shutil
import signal
import sys
import tempfile
import uuid
from multiprocessing import forkserver
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import pytest
from hypothesis import settings

import ipcmem
from ipcmem.client.gpu import torch_captures as captures
from ipcmem.interop import torch_streams
from ipcmem.settings.checks import is_built_in
from ipcmem.system import driver
from tests.gpu import fence_report, kernels
from tests.support import Children, MiB, audit, faulty_build, raw_clients, serving, wait_until

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

# A shell's background job ignores Ctrl-C, and so would the processes that the tests interrupt.
if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)

modules_set_aside = 0
gpu = pytest.mark.gpu
GPU_BACKINGS = [
    pytest.param((kind, backing), id=f"{kind}-{backing}", marks=gpu)
    for kind, backing in [
        ("device", "virtual"),
        ("device", "mempool"),
        ("pinned", "memfd"),
        ("pinned", "mempool"),
    ]
]


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail the GPU tests instead of skipping them")
    parser.addoption("--offline", action="store_true", help="build models from their config, not from the hub")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """Each of xdist's workers starts with one stretch of the list. Those begin with the long tests, longest first."""
    limits = {item: marker.args[0] for item in items if (marker := item.get_closest_marker("timeout"))}
    long = sorted(limits, key=lambda item: (item.get_closest_marker("gpu") is not None, -limits[item]))
    short, workers = [item for item in items if item not in limits], getattr(config, "workerinput", {})
    count, dealt = workers.get("workercount", 1), []
    for worker in range(count):
        own = long[worker::count]
        room = max((len(items) - len(dealt)) // (count - worker) - len(own), 0)
        dealt, short = [*dealt, *own, *short[:room]], short[room:]
    items[:] = dealt + short


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol():
    """The check for leaks collects often, and would read all of torch each time. So big imports are set aside."""
    global modules_set_aside
    if len(sys.modules) > modules_set_aside + 100:
        modules_set_aside = len(sys.modules)
        gc.collect()
        gc.freeze()
    return (yield)


@functools.cache
def why_no_gpu():
    try:
        driver.uuid_of(0)
    except ipcmem.CudaUnavailable as error:
        return str(error)
    return None


def pytest_runtest_setup(item):
    audit.test, item.failed = item, False
    if item.get_closest_marker("gpu") and why_no_gpu():
        if item.config.getoption("--require-gpu"):
            pytest.fail(f"--require-gpu: {why_no_gpu()}", pytrace=False)
        pytest.skip(f"needs a GPU: {why_no_gpu()}")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    item.failed = getattr(item, "failed", False) or report.failed
    if report.failed and item.get_closest_marker("gpu"):
        report.sections.append(("fences and streams", fence_report.describe()))
    if report.skipped and item.get_closest_marker("gpu") and item.config.getoption("--require-gpu"):
        report.outcome, report.longrepr = "failed", f"--require-gpu: {report.longrepr[2]}"
    return report


@pytest.fixture(scope="session", autouse=True)
def private_runtime_directory():
    """Keeps every test away from the daemon of the user who runs them."""
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory(dir="/tmp") as directory:
        for name in ("IPCMEM_TMPDIR", "XDG_RUNTIME_DIR"):
            patch.setenv(name, directory)
        for name in ("IPCMEM_ADDRESS", "SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID"):
            patch.delenv(name, raising=False)
        yield


@pytest.fixture(autouse=True)
def forget_earlier_gpu_work():
    """After a graph capture, or work on another library's stream, a process's tensors would move no more."""
    captures.count, torch_streams.has_unseen_work = 0, False


@pytest.fixture
def short_path():
    """A directory whose name leaves room for a socket's."""
    directory = tempfile.mkdtemp(dir="/tmp")
    yield directory
    shutil.rmtree(directory)


@pytest.fixture(scope="session")
def build(tmp_path_factory, worker_id):
    """Where the build of faulty_build.py is."""
    pytest.importorskip("Cython")
    base = tmp_path_factory.getbasetemp()
    directory = (base if worker_id == "master" else base.parent) / "faulty-build"
    faulty_build.make(directory)
    return directory


@pytest.fixture(scope="session")
def shared_daemons():
    daemons = []
    yield daemons
    for daemon in daemons:
        daemon.__exit__()


@pytest.fixture
def daemon(shared_daemons, request):
    """Tests take turns on one daemon, and each must leave it empty. After a failure the next gets a new one."""
    daemon = shared_daemons.pop() if shared_daemons else ipcmem.Daemon()
    client = ipcmem.connect(daemon.address)
    before = audit.tallies(client)
    yield daemon
    try:
        if not request.node.failed:
            audit.check(client, before)
            for pool in client.pools():
                if is_built_in(pool.name):
                    wait_until(lambda pool=pool: pool.trim() >= 0 and not pool.stats().reserved)
                else:
                    client.remove_pool(pool)
            shared_daemons.append(daemon)
    finally:
        if daemon not in shared_daemons:
            daemon.__exit__()


@pytest.fixture
def own_daemon():
    """For a test that stops it, or counts what it has."""
    with ipcmem.Daemon() as daemon, audit.audited(daemon.address):
        yield daemon


@pytest.fixture
def mortal():
    """A daemon whose server a test may kill."""
    with ipcmem.Daemon() as daemon, audit.audited(daemon.address, server_may_die=True):
        yield daemon


@pytest.fixture
def client(daemon):
    return ipcmem.connect(daemon.address)


@pytest.fixture
def children(daemon):
    children = Children()
    yield children
    children.end()


@pytest.fixture(params=[pytest.param(("host", "memfd"), id="host"), *GPU_BACKINGS])
def backing(request):
    return request.param


@pytest.fixture(params=GPU_BACKINGS)
def gpu_backing(request):
    return request.param


def _register(client, backing, capacity=64 * MiB, **settings):
    return client.register_pool(f"p-{uuid.uuid4()}", kind=backing[0], backing=backing[1], capacity=capacity, **settings)


@pytest.fixture
def make_pool(client, backing):
    return functools.partial(_register, client, backing)


@pytest.fixture
def make_gpu_pool(client, gpu_backing):
    return functools.partial(_register, client, gpu_backing)


@pytest.fixture
def pool(make_pool):
    """Each of the five backings in turn."""
    return make_pool()


@pytest.fixture
def gpu_pool(make_gpu_pool):
    return make_gpu_pool()


@pytest.fixture
def host(client):
    return client.pool("host")


@pytest.fixture
def device(client):
    return client.pool("cuda:0")


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def default_daemon(client, monkeypatch):
    forkserver.ensure_running()  # or it would keep the address for later tests
    monkeypatch.setenv("IPCMEM_ADDRESS", client.address)


@pytest.fixture(params=["ipcmem", "torch"])
def either(request, torch):
    """The drop-in's fork context, or torch's."""
    import ipcmem.torch.multiprocessing as mp

    return (mp if request.param == "ipcmem" else torch.multiprocessing).get_context("fork")


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


@pytest.fixture
def pending_receive(torch):
    return kernels.PendingReceive()


@pytest.fixture
def address(short_path):
    return f"ipc://{short_path}/ctl"


@pytest.fixture
def serve():
    """Runs `ipcmem serve` until the test has ended."""
    with contextlib.ExitStack() as stack:
        yield lambda *arguments, **options: stack.enter_context(serving(*arguments, **options))


@pytest.fixture
def start(address, short_path):
    """Starts a daemon for raw clients. It must end alive, with no traceback in its log."""
    with contextlib.ExitStack() as stack:
        yield functools.partial(raw_clients.launch, address, Path(short_path, "log"), stack)


@pytest.fixture
def target(start):
    return start("")


@pytest.fixture(params=["share", "queue", "topic", "store"])
def carry(request, client):
    """Takes an object through each of the ways that follow the rule for objects."""

    def by_queue(obj, pool=None):
        queue = client.queue(pool=pool)
        queue.put(obj)
        return queue.get()

    def by_topic(obj, pool=None):
        topic = client.topic(pool=pool)
        with topic.subscribe(writable=True) as subscription:
            topic.publish(obj)
            return subscription.get()

    def by_store(obj, pool=None):
        client.store.put("value", obj, pool=pool)
        value = client.store.get("value", writable=True)
        del client.store["value"]
        return value

    def by_share(obj, pool=None):
        return pickle.loads(ForkingPickler.dumps(client.share(obj, pool=pool)))

    return {"share": by_share, "queue": by_queue, "topic": by_topic, "store": by_store}[request.param]
