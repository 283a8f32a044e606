"""The drop-in. Tests that take `either` run on torch.multiprocessing too, which shows that the meaning is the same."""

import concurrent.futures
import itertools
import multiprocessing.connection
import multiprocessing.pool
import os
import pickle
import queue
import selectors
import signal
import threading
import time
import weakref

import numpy as np
import pytest

import ipcmem
from ipcmem.client.objects.parts import may_hold_tensors
from ipcmem.client.references.reference import locate
from tests.gpu import kernels
from tests.support import PATIENCE, churn, descriptors, finish, is_running, kill, linger, receive, wait_until

torch = pytest.importorskip("torch")
import ipcmem.torch.multiprocessing as mp  # noqa: E402
from ipcmem.torch import _moving  # noqa: E402

pytestmark = pytest.mark.usefixtures("default_daemon")

fork, spawn = mp.get_context("fork"), mp.get_context("spawn")
KINDS = ["Queue", "SimpleQueue", "JoinableQueue"]


@pytest.fixture
def run(children):
    def run(context, target, *arguments):
        process = context.Process(target=target, args=arguments)
        process.start()
        children.started.append(process)
        return process

    return run


def test_every_public_name_is_there():
    theirs = [name for name in dir(torch.multiprocessing) if not name.startswith("_")]
    assert (
        dir(mp) == theirs and all(hasattr(mp, name) for name in theirs) and mp.__all__ == torch.multiprocessing.__all__
    )
    from ipcmem.torch.multiprocessing.reductions import reduce_tensor

    assert reduce_tensor is torch.multiprocessing.reductions.reduce_tensor
    assert spawn.get_start_method() == "spawn" and spawn.get_context("fork") is fork and spawn.get_context() is spawn
    assert isinstance(fork.JoinableQueue(), multiprocessing.queues.JoinableQueue)
    assert mp.Process().name.startswith("Process-") and spawn.Process().name.startswith("SpawnProcess-")
    with pytest.raises(ValueError, match="cannot find context"):
        mp.get_context("teleport")


def fill_column(inbox, outbox):
    whole, column = inbox.get()
    column.fill_(4)
    outbox.put(whole.untyped_storage()._cdata == column.untyped_storage()._cdata)
    inbox.get()
    outbox.put(whole.sum().item())


@pytest.mark.parametrize("kind", KINDS)
def test_both_sides_see_each_others_writes_through_every_view(either, run, kind):
    x, inbox, outbox = torch.zeros(5, 5), getattr(either, kind)(), either.Queue()
    unsent, worker = x[0], run(either, fill_column, inbox, outbox)
    inbox.put([x, x[:, 1]])
    assert outbox.get(timeout=PATIENCE) and x.sum() == 20 and unsent.tolist() == [0, 4, 0, 0, 0] and x.is_shared()
    x.share_memory_().add_(1)
    inbox.put("look")
    assert outbox.get(timeout=PATIENCE) == 45
    finish(worker)


@pytest.mark.filterwarnings("ignore")
def test_every_kind_of_tensor_arrives_as_it_does_with_torch(either):
    q, parameter = either.SimpleQueue(), torch.nn.Parameter(torch.ones(3))
    parameter.grad = torch.ones(3)
    sent = [parameter, torch.ones(2, requires_grad=True), torch.arange(9)[4::2], torch.empty(0, 3)]
    sent += [torch.eye(3).to_sparse(), torch.ones(2).bfloat16(), torch.nn.Parameter(torch.tensor(1), False)]
    device = "meta" if torch.__version__ >= "2.7" else "cpu"  # an earlier one cannot send that
    q.put([*sent, torch.empty(2, device=device), torch.arange(3).storage()])
    *got, meta, storage = q.get()
    for a, b in zip(sent, got, strict=True):
        assert (type(a), a.dtype, a.shape, a.requires_grad, b.grad) == (
            type(b),
            b.dtype,
            b.shape,
            b.requires_grad,
            None,
        )
        assert a.to_dense().tolist() == b.to_dense().tolist()
    assert (got[2].storage_offset(), got[2].stride(), got[2].untyped_storage().nbytes()) == (4, (2,), 72)
    assert meta.device.type == device and storage.tolist() == [0, 1, 2]
    with pytest.raises(RuntimeError, match="requires_grad"):
        q.put(parameter * 2)


def test_other_objects_go_by_value_and_connections_travel(either, host):
    q, (ours, theirs), array = either.SimpleQueue(), either.Pipe(), host.zeros(9).numpy()
    q.put([array, theirs])
    copy, connection = q.get()
    copy[:] = 1
    connection.send(tensor := torch.zeros(2))
    ours.recv().fill_(1)
    assert not array.any() and not locate(copy.ctypes.data) and tensor.sum() == 2


def test_a_tensor_that_torch_shares_already_stays_shared_with_whoever_has_it(either, run):
    tensor, q, go = torch.zeros(2).share_memory_(), either.Queue(), either.Event()
    early = run(either, lambda: go.wait() and tensor.add_(1))
    q.put(tensor)
    twin = q.get()
    go.set()
    finish(early)
    assert tensor.tolist() == twin.tolist() == [1, 1]


@pytest.mark.parametrize("maxsize", [2, 5000])
def test_bounds_timeouts_and_closing(either, maxsize):
    q = either.Queue(maxsize)
    for number in range(maxsize):
        q.put(number)
    assert q.full() and q.qsize() == maxsize
    for refused in (lambda: q.put_nowait(0), lambda: q.put(0, timeout=0.01)):
        with pytest.raises(queue.Full):
            refused()
    assert [q.get() for _ in range(maxsize)] == list(range(maxsize)) and q.empty()
    for refused in (q.get_nowait, lambda: q.get(timeout=0.01), lambda: q.get(timeout=-1)):
        with pytest.raises(queue.Empty):
            refused()
    q.cancel_join_thread()
    q.close()
    q.join_thread()
    with pytest.raises(ValueError, match="is closed"):
        q.put(1)


def produce(q, producer, count):
    for number in range(count):
        q.put((producer, number))


def consume(q, pipe):
    pipe.send(list(iter(q.get, None)))


def test_a_queue_is_unbounded_and_keeps_each_producers_order(client, run):
    q = fork.Queue()
    finish(run(fork, produce, q, 0, 20_000))  # it ends though nobody reads
    assert q.qsize() == 20_000 and not q.full()
    pipes = [multiprocessing.Pipe() for _ in range(2)]
    for _, theirs in pipes:
        run(fork, consume, q, theirs)
    for producer in [run(fork, produce, q, n, 10_000) for n in (1, 2)]:
        finish(producer)
    q.put(None)
    q.put(None)
    seen = [receive(ours) for ours, _ in pipes]
    assert len({*seen[0], *seen[1]}) == len(seen[0]) + len(seen[1]) == 40_000
    for items, producer in itertools.product(seen, range(3)):
        own = [item for item in items if item[0] == producer]
        assert own == sorted(own)


def work(q, done):
    for tensor in iter(q.get, None):
        done += tensor
        q.task_done()


def test_join_waits_for_task_done(either, run):
    q, done = either.JoinableQueue(), torch.zeros(1).share_memory_()
    run(either, work, q, done)
    for _ in range(20):
        q.put(torch.ones(1))
    q.join()
    assert done == 20
    with pytest.raises(ValueError, match="too many times"):
        q.task_done()


def wait_in_get(q, pipe):
    pipe.send("waiting")
    q.get()


@pytest.mark.parametrize("kind", KINDS)
def test_a_killed_reader_jams_nothing(run, kind):
    q, (ours, theirs) = getattr(fork, kind)(), multiprocessing.Pipe()
    reader = run(fork, wait_in_get, q, theirs)
    receive(ours)
    time.sleep(0.05)  # lets it get into `get`; the outcome is the same if it has not
    kill(reader)
    q.put(torch.ones(1))
    assert q.get() == 1


def send_and_die(q, device):
    for number in range(300):
        q.put(torch.full((100,), number, device=device))
    ipcmem.synchronize()
    os.kill(os.getpid(), signal.SIGKILL)


def forward(source, target, count):
    for _ in range(count):
        target.put(source.get())


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_a_tensor_outlives_its_sender_can_be_forwarded_and_takes_no_descriptor(client, run, device):
    context, pool = (fork, client.pool("host")) if device == "cpu" else (spawn, client.pool(device))
    first, second = context.Queue(), context.Queue()
    run(context, send_and_die, first, device).join()
    finish(run(context, forward, first, second, 300))
    churn(pool, 800)
    got, before = [second.get_nowait()], descriptors()
    got += [second.get_nowait() for _ in range(299)]
    assert descriptors() < before + 5 and [tensor[-1].item() for tensor in got] == list(range(300))


def test_plain_containers_hide_no_tensor_however_they_are_linked():
    q, circle, doubling = fork.Queue(), [], [1]
    circle.append(circle)
    for _ in range(50):
        doubling = [doubling, doubling]
    for around in (
        lambda x: [circle, x],
        lambda x: [doubling, {"a": (x,)}],
        lambda x: {x: 1},
        lambda x: [*range(99), x],
    ):
        item = around(x := torch.zeros(3))
        assert may_hold_tensors(item) and not may_hold_tensors(around(1))
        q.put(around(1))
        q.put(item)
        assert len(q.get()) == len(q.get()) == len(item) and ipcmem.buffer_of(x).nbytes == 12


def test_the_move_happens_at_the_call():
    q, tensor = fork.Queue(), torch.zeros(3)
    q.put(tensor)
    assert ipcmem.buffer_of(tensor).pool.name == "host"
    with fork.Pool(1) as pool:
        pool.apply_async(time.sleep, (0.1,))
        for submit in (pool.map_async, pool.imap, pool.imap_unordered, pool.apply_async):
            submit(len, [{"x": (tensor := torch.zeros(3))}])
            ipcmem.buffer_of(tensor)


def test_without_a_swap_a_tensor_with_unseen_users_goes_torchs_way(monkeypatch):
    monkeypatch.setattr(_moving, "CAN_SWAP", False)
    q, view, base, held = fork.Queue(), torch.zeros(2, 3).view(6), torch.zeros(6), torch.zeros(6)
    others = base[:3], held.untyped_storage()
    q.put([view, base, held])
    for tensor in q.get():
        tensor.fill_(1)
    assert view.sum() == 6 and others[0].sum() == 3 and others[1].data_ptr() == held.data_ptr()
    assert ipcmem.buffer_of(view).pool.stats().buffers == 1


def test_without_a_swap_a_view_that_is_taken_in_mid_move_is_not_left_behind(monkeypatch):
    monkeypatch.setattr(_moving, "CAN_SWAP", False)
    q, tensor, views = fork.Queue(), torch.zeros(6), []

    class TakesAView:
        def __reduce__(self):
            views.append(tensor[3:])
            return int, ()

    q.put([tensor, TakesAView()])
    q.get()[0].fill_(1)
    assert tensor.sum() == 6 and views[0].sum() == 3


def test_a_storage_that_arrives_twice_is_one_storage(either):
    q, x = either.SimpleQueue(), torch.arange(5.0)
    q.put(x[1:])
    q.put(x[:-1])
    first, second = q.get(), q.get()
    with pytest.raises(RuntimeError, match="single memory location"):
        first.add_(second)


def test_threads_that_send_one_tensor_at_once_share_one_copy():
    for _ in range(10):
        queues, tensor, gate = [fork.Queue(), fork.Queue()], torch.zeros(1 << 21), threading.Barrier(2)
        with concurrent.futures.ThreadPoolExecutor(2) as threads:
            list(threads.map(lambda q, tensor=tensor, gate=gate: (gate.wait(), q.put(tensor)), queues))
        tensor[-1] = 1
        assert [q.get()[-1] for q in queues] == [1, 1]


def test_old_memory_is_kept_only_for_a_numpy_view():
    array = np.ones(1 << 20)
    q, alone, viewed = fork.Queue(), torch.from_numpy(array), torch.ones(1 << 20)
    view, gone = viewed.numpy() if _moving.CAN_SWAP else np.ones(1), weakref.ref(array)
    del array
    q.put([alone, viewed])
    assert gone() is None and torch.zeros(1 << 20).sum() == 0 and view.all()


def fill_and_add(tensor):
    return tensor.fill_(4) + 1


def test_a_pool_shares_arguments_and_results_and_reports_errors(either):
    tensors = [torch.zeros(2) for _ in range(4)]
    with either.Pool(2) as pool:
        assert [t.tolist() for t in pool.map(fill_and_add, tensors, 1)] == [[5, 5]] * 4
        assert sum(t.sum() for t in tensors) == 32 and pool.starmap(pow, iter([(2, 3)])) == [8]
        with pytest.raises((AttributeError, pickle.PicklingError), match="local"):
            pool.apply(lambda: 0)
        with pytest.raises(ZeroDivisionError):
            pool.apply(divmod, (1, 0))
        pool.close()
        pool.join()


def test_a_result_outlives_its_worker():
    with fork.Pool(1, maxtasksperchild=1) as pool:
        assert [tensor.sum() for tensor in pool.map(torch.ones, range(4), 1)] == [0, 1, 2, 3]


def test_imap_takes_only_so_much_of_an_endless_input(either):
    numbers = itertools.count()
    with either.Pool(1) as pool:
        pool.imap(time.sleep, (PATIENCE for _ in numbers))
        time.sleep(0.3)
    assert next(numbers) < 10_000


def test_a_killed_idle_worker_does_not_jam_its_pool():
    with fork.Pool(1) as pool:
        os.kill(pid := pool.apply(os.getpid), signal.SIGKILL)
        wait_until(lambda: not os.path.exists(f"/proc/{pid}"))
        assert pool.apply_async(os.getpid).get(PATIENCE) != pid


def own_a_pool(pipe):
    with fork.Pool(2) as pool:
        pipe.send([worker.pid for worker in pool._pool])
        linger()


def test_workers_end_with_a_killed_owner(children):
    owner, pipe = children.talk(own_a_pool, method="fork")
    workers = receive(pipe)
    kill(owner)
    wait_until(lambda: not any(map(is_running, workers)))


def test_multiprocessings_own_pool_takes_the_context(either):
    with multiprocessing.pool.Pool(2, context=either) as pool:
        assert pool.map(abs, range(-50, 0)) == list(range(50, 0, -1))
        pool.imap(time.sleep, itertools.repeat(0.01))


def test_a_queues_descriptor_is_ready_only_while_it_has_an_item(either):
    q = either.SimpleQueue()
    with selectors.DefaultSelector() as selector:
        selector.register(q._reader, selectors.EVENT_READ)
        for number in range(300):
            q.put(number)
            assert (number % 2 or selector.select(PATIENCE)) and q.get() == number and not selector.select(0.0002)


def test_executors_loaders_and_wait_take_the_context(either):
    with concurrent.futures.ProcessPoolExecutor(1, either) as executor:
        assert [executor.submit(torch.ones, n).result(PATIENCE).sum() for n in (1, 2)] == [1, 2]
    loader = torch.utils.data.DataLoader(np.arange(4), 2, num_workers=1, multiprocessing_context=either)
    assert [batch.tolist() for batch in loader] == [[0, 1], [2, 3]]
    q = either.Queue()
    assert not multiprocessing.connection.wait([q._reader], 0.01)
    threading.Timer(0.05, q.put, (1,)).start()
    assert multiprocessing.connection.wait([q._reader], PATIENCE) and q.get() == 1
    assert not multiprocessing.connection.wait([q._reader], 0.01)


def train(rank, model, steps):
    torch.set_num_threads(1)
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    for _ in range(200):
        inputs = torch.rand(16, 4, device=steps.device)
        optimizer.zero_grad()
        (model(inputs) - inputs.sum(1, keepdim=True)).square().mean().backward()
        optimizer.step()
        steps[rank] += 1


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_hogwild_workers_train_their_parents_model(device):
    model, steps = torch.nn.Linear(4, 1, device=device), torch.zeros(2, device=device)
    model.bias.share_memory_()  # torch's way, beside ours
    mp.spawn(train, (model, steps), nprocs=2)
    assert steps.tolist() == [200, 200] and (model(torch.full((4,), 0.5, device=device)) - 2).abs() < 0.1
    ipcmem.buffer_of(model.weight)


def double(inbox, outbox):
    for tensor in iter(inbox.get, None):
        with torch.cuda.stream(torch.cuda.Stream()):
            outbox.put(tensor.mul_(2))
        del tensor


@pytest.mark.gpu
def test_cuda_tensors_move_behind_their_pending_work_and_stay_shared(run):
    inbox, outbox, x = spawn.Queue(), spawn.Queue(), torch.zeros(1000, device="cuda")
    worker = run(spawn, double, inbox, outbox)
    kernels.sleep(0.25)
    x.fill_(1)
    for expected in (2, 4):
        inbox.put(x)
        assert outbox.get(timeout=PATIENCE).data_ptr() == x.data_ptr() and (x == expected).all()
    inbox.put(None)
    finish(worker)


def replay_after_sending(inbox, outbox):
    x, graph = torch.zeros(4, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        x += 1
    outbox.put(x)
    graph.replay()
    torch.cuda.synchronize()
    outbox.put("replayed")
    inbox.get()


@pytest.mark.gpu
def test_after_a_graph_capture_a_tensor_keeps_its_address_and_is_still_shared(run):
    inbox, outbox = spawn.Queue(), spawn.Queue()
    run(spawn, replay_after_sending, inbox, outbox)
    x, _ = outbox.get(timeout=PATIENCE), outbox.get(timeout=PATIENCE)
    assert x.tolist() == [1] * 4
