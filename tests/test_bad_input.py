"""Nothing that a client sends or scribbles may crash the daemon, hang it, or keep it from the others."""

import contextlib
import functools
import math
import mmap
import os
import pickle
import random
import resource
import socket
import subprocess
import sys
import threading
import uuid
from pathlib import Path

import msgspec
import numpy as np
import pytest
import zmq
from support import PATIENCE, KiB, MiB, descriptors, finish, holds, pattern, receive, wait_until

import ipcmem
from ipcmem import protocol as p
from ipcmem.address import Address
from ipcmem.ledger import keeper
from ipcmem.server.roster import MAX_CLIENTS
from ipcmem.server.service import AnyRequest

PREFIX = p.encode(p.Stop())[:8]
BLOCKS = keeper.MAX_SHELVES * 64


class Target:
    """A daemon of the test's own, and ways to reach it that leave out the client's checks."""

    def __init__(self, address, process, log, stack):
        self.address, self.pid, self._process, self._log, self._stack = address, process.pid, process, log, stack
        self._context = zmq.Context()
        self._context.set(zmq.MAX_SOCKETS, 2048)
        stack.callback(self._context.destroy, linger=0)

    @functools.cached_property
    def client(self):
        return ipcmem.connect(self.address)

    def dial(self, kind=socket.SOCK_SEQPACKET):
        address = Address.parse(self.address)
        connection = self._stack.enter_context(socket.socket(socket.AF_UNIX, kind))
        connection.connect(address.descriptor_path if kind == socket.SOCK_SEQPACKET else address.path)
        connection.settimeout(PATIENCE)
        return connection

    def dealer(self, rcvhwm=1000):
        dealer = self._context.socket(zmq.DEALER)
        dealer.rcvhwm = rcvhwm
        dealer.linger, dealer.rcvtimeo, dealer.sndtimeo = 0, PATIENCE * 1000, PATIENCE * 1000
        self._stack.callback(dealer.close)
        dealer.connect(self.address)
        return dealer

    def check(self):
        assert self._process.poll() is None, f"the daemon ended with {self._process.returncode}"
        assert "Traceback" not in (log := self._log.read_text()), log[-3000:]

    def serves_others(self):
        self.check()
        self.client.store["proof"] = pattern(1, 8 * KiB)
        assert np.array_equal(self.client.store.pop("proof"), pattern(1, 8 * KiB))


class Raw:
    """An admitted client that sends whatever it is told to. It lives as long as its connection."""

    def __init__(self, target, pages=0):
        self._target, self.connection = target, target.dial()
        self.connection.send(p.encode(p.Hello(pages=pages)))
        self.welcome = hear(self.connection, p.Welcome)

    @functools.cached_property
    def dealer(self):
        return self._target.dealer()

    def encode(self, request):
        return p.encode(p.Call(self.welcome.token, request))

    def call(self, request):
        self.dealer.send(self.encode(request))
        return p.decode(self.dealer.recv(), p.reply_type(type(request))).value


def hear(connection, expected):
    return p.decode(connection.recv(1 << 18), expected | p.Failure)  # the kernel closes any descriptor for us


def read_to_the_end(connection):
    with connection, contextlib.suppress(ConnectionError):
        connection.shutdown(socket.SHUT_WR)
        while connection.recv(1 << 18):
            pass


@pytest.fixture
def start(address, short_path):
    """Starts a daemon that sees no GPU, after some code that lowers its limits. It must end alive and unsurprised."""
    log, targets = Path(short_path, "log"), []

    def start(setup=""):
        code = f"{setup}\nfrom ipcmem.cli import main\nmain()"
        command = [sys.executable, "-c", code, "serve", "--address", address]
        with log.open("w") as errors:
            process = subprocess.Popen(command, stderr=errors, env={**os.environ, "CUDA_VISIBLE_DEVICES": ""})
        stack.callback(process.wait)
        stack.callback(process.kill)
        wait_until(lambda: "listening" in log.read_text() or process.poll() is not None)
        targets.append(Target(address, process, log, stack))
        targets[0].check()
        return targets[0]

    with contextlib.ExitStack() as stack:
        yield start
        for target in targets:
            target.check()


@pytest.fixture
def target(start):
    return start()


def mutated(rng, data):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        at, length = rng.randrange(len(data) + 1), rng.choice([1, 1, 2, 4, 8])
        match rng.randrange(5):
            case 0:
                del data[at:]
            case 1:
                data[at:at] = rng.randbytes(length)
            case 2:
                data[at : at + length] = rng.choice([b"\x00", b"\xff"]) * length
            case 3:
                data[at : at + length] = rng.randbytes(length)
            case 4 if at < len(data):
                data[at] ^= 1 << rng.randrange(8)
    return bytes(data)


# The control socket

# No size here is both large and possible: the daemon would be right to take that much of the machine.
SIZES = [0, 1, 511, 4 * KiB, MiB, 1 << 50, 1 << 62]
INDICES = [0, 1, 2, 3, 4, 63, 64, 65, 255, 256, BLOCKS - 1, BLOCKS, BLOCKS + 64, 1 << 31, (1 << 32) - 1]
WORDS = ["", "a", "b", "host", "memfd", "pinned", "cuda:", "cuda:-1", p.MESSAGE_POOL, "\0", "%s\n", "é" * 200]
WORDS += ["x" * 5000, str(uuid.UUID(int=1))]


def wild(rng, kind):
    """A value of a type of the protocol's, from the ends of its range."""
    types = msgspec.inspect
    match kind:
        case types.StructType():
            return kind.cls(*(wild(rng, field.type) for field in kind.fields))
        case types.UnionType():
            return wild(rng, rng.choice(kind.types))
        case types.LiteralType():
            return rng.choice(kind.values)
        case types.IntType():
            return rng.choice(INDICES if kind.lt else [*SIZES, 2, 3] if kind.le else [-1, 1, (1 << 64) - 1])
        case types.FloatType():
            return rng.choice([0.0, 1e-300, 1e300, math.inf])
        case types.StrType():
            return rng.choice(WORDS)
        case types.BoolType():
            return rng.random() < 0.5
        case types.UUIDType():
            return uuid.UUID(int=rng.randrange(3))
        case types.NoneType():
            return None
    raise NotImplementedError(kind)


def wild_requests(seed, count, without=()):
    rng = random.Random(seed)
    kinds = [kind for kind in msgspec.inspect.type_info(AnyRequest).types if kind.cls not in (p.Stop, *without)]
    return [wild(rng, rng.choice(kinds)) for _ in range(count)]


def answer(dealer):
    """The reply's kind: "Reply", or the name of an error that the daemon meant to raise."""
    reply = msgspec.msgpack.decode(dealer.recv().removeprefix(PREFIX))
    assert "the daemon failed" not in reply.get("text", "")
    return reply.get("error", reply["type"])


def test_every_mangled_request_gets_an_answer(target):
    raw, rng, answers = Raw(target), random.Random(1), set()
    for number, request in enumerate(wild_requests(1, 2000, without=[p.MakeRoom, p.GrantPages])):
        data = raw.encode(request)
        raw.dealer.send(rng.choice([mutated(rng, data)] * 4 + [PREFIX + rng.randbytes(20), rng.randbytes(20)]))
        answers.add(answer(raw.dealer))
        if number % 500 == 0:
            target.serves_others()
    assert {"Reply", "ProtocolError", "AccessDenied"} <= answers


def test_every_request_with_wild_values_gets_an_answer(start):
    target = start("from ipcmem.server import pools; pools._UNMAP_SECONDS = 0")  # a raw client unmaps nothing
    kept, queue = target.client.pool("host").copy_from(pattern(2)), target.client.queue()
    queue.put(kept)
    raw, answers = Raw(target), set()
    for number, request in enumerate(wild_requests(2, 2000, without=[p.DeleteChannel, p.GrantPages])):
        raw.dealer.send(raw.encode(request))
        answers.add(answer(raw.dealer))
        if number % 500 == 0:
            target.serves_others()
    assert {"Reply", "ValueError", "PoolNotFound", "PoolExhausted", "StaleBuffer"} <= answers
    assert holds(queue.get_nowait(), 2)
    for request in wild_requests(3, 400):
        raw.dealer.send(raw.encode(request))
        answer(raw.dealer)
    assert holds(kept, 2)


@pytest.mark.parametrize("space", ["queue", "topic"])
def test_a_block_number_beyond_the_ledger_does_not_wrap_around(target, space):
    channel, raw = getattr(target.client, space)("channel"), Raw(target)
    named = raw.call(p.LookUp(space, "channel"))
    for laps in (1, 2, 100, 1023):
        raw.dealer.send(raw.encode(p.DeleteChannel(space, None, named.block + laps * BLOCKS, named.generation)))
        wait_until(lambda: target.check() or raw.dealer.poll(10))
        assert answer(raw.dealer) == "Reply"
    (channel.put if space == "queue" else channel.publish)("still open")


def test_a_request_cut_short_anywhere_is_refused(target):
    raw = Raw(target)
    data = raw.encode(p.RegisterPool(p.PoolSettings("frames", "host", MiB)))
    for length in range(len(data)):
        raw.dealer.send(data[:length])
        assert answer(raw.dealer) == "ProtocolError"
    assert raw.call(p.ListPools()) == []


@pytest.mark.parametrize("opening", [b"\x91", b"\x81\xa1k"], ids=["arrays", "maps"])
def test_a_deeply_nested_message_is_refused_on_both_sockets(target, opening):
    raw, connection = Raw(target), target.dial()
    nest = b"\x82\xa1k" + opening * (16_000 // len(opening))
    raw.dealer.send(raw.encode(None)[:-1] + nest)
    assert answer(raw.dealer) == "ProtocolError"
    connection.send(PREFIX + nest)
    with pytest.raises(ipcmem.ProtocolError):
        hear(connection, p.Welcome)


@pytest.mark.parametrize("frames", [2, 50_000])
def test_a_request_of_many_frames_is_refused(target, frames):
    raw = Raw(target)
    raw.dealer.send_multipart([raw.encode(p.Stop())] * frames)
    with pytest.raises(ipcmem.ProtocolError, match=f"one frame, not {frames}"):
        p.decode(raw.dealer.recv(), p.Failure)
    assert raw.call(p.ListPools()) == []


def test_an_oversized_request_costs_its_sender_the_connection(target):
    raw = Raw(target)
    with raw.dealer.get_monitor_socket(zmq.EVENT_DISCONNECTED) as monitor:
        raw.dealer.send(raw.encode(p.FindPool("x" * p.MAX_MESSAGE_BYTES)))
        assert monitor.poll(PATIENCE * 1000)
        raw.dealer.disable_monitor()
    with pytest.raises(ValueError, match=f"can have {p.MAX_MESSAGE_BYTES} bytes"):
        target.client._session.link.call(p.FindPool("x" * p.MAX_MESSAGE_BYTES))
    target.serves_others()


def test_bytes_that_are_not_zeromq_leave_nothing_behind(target):
    target.serves_others()
    rng, before = random.Random(4), descriptors(target.pid)
    greeting = b"\xff" + bytes(8) + b"\x7f\x03\x01" + b"NULL".ljust(52, b"\0")
    ready = b"\x04\x1c\x05READY\x0bSocket-Type\0\0\0\x06DEALER"
    for _ in range(300):
        with target.dial(socket.SOCK_STREAM) as connection, contextlib.suppress(ConnectionError):
            connection.sendall(mutated(rng, greeting + ready + b"\x00\x08" + PREFIX))
            connection.recv(64)
    target.serves_others()
    wait_until(lambda: descriptors(target.pid) <= before)


def resident_bytes(pid):
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * mmap.PAGESIZE


def test_replies_that_nobody_reads_do_not_pile_up(target):
    raw, queue = Raw(target), target.client.queue("queue")
    named = raw.call(p.LookUp("queue", "queue"))
    for number in range(400):  # so that a list of them is 100 kB
        raw.call(p.Bind("topic", f"{number:255}", named.block, named.generation))
    before, deaf = resident_bytes(target.pid), Raw(target)
    deaf.dealer = target.dealer(rcvhwm=1)
    for _ in range(3000):
        deaf.dealer.send(deaf.encode(p.ListNames("topic")))
    deaf.dealer.send(deaf.encode(p.Bind("queue", "last", named.block, named.generation)))
    wait_until(lambda: raw.call(p.LookUp("queue", "last")))
    assert resident_bytes(target.pid) - before < 100 * MiB
    queue.put("served")
    target.serves_others()


@pytest.mark.parametrize("kind", ["garbage", "status", "unbind", "notices", "greetings"])
def test_others_are_served_during_a_flood(target, kind):
    held = [target.client.pool("host").empty(1) for _ in range(20_000)]  # so that a sweep has work to do
    raw, over, sent = Raw(target), threading.Event(), []
    send = {
        "garbage": lambda: raw.dealer.send(b"garbage"),
        "status": lambda: raw.dealer.send(raw.encode(p.GetStatus())),
        "unbind": lambda: raw.dealer.send(raw.encode(p.Unbind("store", "nothing"))),
        "notices": lambda: raw.connection.send(p.encode(p.Unmapped(1))),
        "greetings": lambda: Raw(target, pages=1).connection.close(),
    }[kind]

    def flood():
        while not over.is_set():
            sent.append(send())

    flooder = threading.Thread(target=flood)
    flooder.start()
    try:
        wait_until(lambda: len(sent) > 200)
        for _ in range(3):
            target.serves_others()
            assert Raw(target).call(p.GetStats(held[0].pool._info.id)).buffers >= len(held)
        assert flooder.is_alive()
    finally:
        over.set()
        flooder.join()


# The descriptor socket


def test_mangled_messages_on_the_descriptor_socket_leave_nothing_behind(target):
    target.serves_others()
    rng, raw = random.Random(5), Raw(target)
    raw.call(p.ListPools())
    before, token = descriptors(target.pid), raw.welcome.token
    messages = [p.Hello(), p.Hello(token, 1), p.Hello(b"x"), p.Hello(pages=(1 << 32) - 1), p.Born("name")]
    messages += [p.Fetch(token + bytes([0, 0, 0, 1])), p.Fetch(b""), p.Unmapped(1), p.Failure("ValueError", "")]
    messages = [*map(p.encode, messages), PREFIX + bytes(4 * p.MAX_MESSAGE_BYTES)]
    with open(os.devnull) as stray:
        for number in range(1000):
            connection = target.dial()
            with contextlib.suppress(ConnectionError):
                for data in [messages[0]] * rng.randrange(2) + rng.choices(messages, k=2):
                    data = mutated(rng, data) if rng.random() < 0.4 else data
                    socket.send_fds(connection, [data], [stray.fileno()] * rng.choice([0, 0, 1, 2, 200]))
            read_to_the_end(connection)
            if number % 500 == 0:
                target.serves_others()
    wait_until(lambda: descriptors(target.pid) <= before)
    assert raw.call(p.GetStatus()).clients == 1


def test_stray_descriptors_are_closed_while_their_sender_stays(target):
    raw, (reader, writer) = Raw(target), os.pipe()
    before = descriptors(target.pid)
    for count in (1, 2, 3, 250) * 20:
        socket.send_fds(raw.connection, [p.encode(p.Unmapped(1))], [writer] * count)
    os.close(writer)
    with open(reader) as pipe:
        assert pipe.read() == ""  # which ends once the last copy is closed
    assert descriptors(target.pid) <= before
    assert raw.call(p.ListPools()) == []


def test_only_one_pidfd_stands_for_a_process(target):
    with open(os.devnull) as null, open(os.pidfd_open(os.getpid())) as pidfd:
        for fds, said in ([], "one pidfd"), ([null.fileno()], "not a pidfd"):
            raw = Raw(target)
            socket.send_fds(raw.connection, [p.encode(p.Born("name"))], fds)
            with pytest.raises(ipcmem.ProtocolError, match=said):
                hear(raw.connection, p.Adopted)
        raw = Raw(target)
        for _ in range(2):
            socket.send_fds(raw.connection, [p.encode(p.Born("name"))], [pidfd.fileno()])
    hear(raw.connection, p.Adopted)
    with pytest.raises(ipcmem.ProtocolError, match="once"):
        hear(raw.connection, p.Adopted)


def test_a_connection_that_says_nothing_is_dropped(start):
    target = start("from ipcmem.server import door; door._GREETING_SECONDS = 0.01")
    assert target.dial().recv(1) == b""


# Tickets


def load_mangled_tickets(address):
    rng, outcomes = random.Random(6), set()
    buffer = ipcmem.connect(address).pool("host").copy_from(pattern(3))
    for number in range(5000):
        load, (ticket, *view) = buffer.__reduce_ex__(5)
        # An unknown identity sends the loader to the ticket's path, so that must stay our own daemon's.
        if number % 100 == 0:
            mangled = rng.randbytes(16) + ticket[16:]
        elif number <= len(ticket):
            mangled = ticket[: number - 1]
        else:
            mangled = ticket[:16] + mutated(rng, ticket[16:])
        loaded = ipcmem._load(mangled, *view)
        try:
            outcomes.add(holds(loaded, 3) if loaded.wait(0) else "pending")
        except ipcmem.StaleBuffer:
            outcomes.add("stale")
        load(ticket, *view)
    assert {True, "stale"} <= outcomes <= {True, "stale", "pending"}
    for ticket in (None, "text", 7, bytearray(100)):
        loaded = ipcmem._load(ticket, *view)
        with pytest.raises(TypeError):
            loaded.numpy()
    for shape, offset, strides in ((8 * KiB,), 0, None), ((1,), -1, None), ((2,), 0, (1 << 62,)), ((2,), 0, (-1,)):
        loaded = ipcmem._load(buffer.__reduce_ex__(5)[1][0], shape, "uint8", offset, strides)
        with pytest.raises(ValueError, match="outside its buffer"):
            loaded.numpy()
    assert holds(buffer, 3)


def test_a_mangled_ticket_loads_and_gives_its_buffer_or_an_error(target, children):
    finish(children.start(load_mangled_tickets, target.address))
    assert target.client.pool("host").stats().used == 0


# Shared memory


def shared_words(fd):
    """The parts of a sparse file that are in use, as arrays."""
    words, end = np.frombuffer(mmap.mmap(fd, 0), np.uint64), 0
    with contextlib.suppress(OSError):
        while True:
            begin = os.lseek(fd, end, os.SEEK_DATA)
            end = os.lseek(fd, begin, os.SEEK_HOLE)
            yield words[begin // 8 : end // 8]


def scribble(rng, words, share):
    """Near misses get past more checks than noise does."""
    used = np.flatnonzero(words.copy())  # the daemon writes too
    if used.size:
        at = np.minimum(rng.choice(used, int(used.size * share) + 1), words.size - 2)
        at += rng.random(at.size) < 0.2
        flipped = words[at] ^ np.uint64(1) << rng.integers(0, 64, at.size, np.uint64)
        noise, ones = rng.integers(0, 1 << 64, at.size, np.uint64), np.full(at.size, (1 << 64) - 1, np.uint64)
        choices = [flipped, noise, ones, np.zeros_like(ones), words[rng.choice(used, at.size)], words[at - 1]]
        words[at] = np.choose(rng.integers(0, len(choices), at.size), choices)


def hold_some_of_everything(pipe, address):
    client = ipcmem.connect(address)
    buffers = [client.pool("host").empty(size) for size in (1, 4 * KiB, 64 * KiB) for _ in range(20)]
    held = [pickle.dumps(buffer) for buffer in buffers[::4]]
    for number in range(8):
        name = f"{os.getpid()} {number}"
        queue, topic = client.queue(name), client.topic(name)
        held += [queue, topic, topic.subscribe(), topic.subscribe(), topic.subscribe()]
        client.store[name] = buffers[number::8]
        for buffer in buffers[number::16]:
            queue.put(buffer)
            topic.publish(buffer)
        held.append(queue.claim())
        held[-1].__enter__()
    pipe.send("holding")
    pipe.recv()


def message_segment(raw):
    """The descriptor of the first segment of messages."""
    grants = (raw.call(p.GrantSegment(segment, False)) for segment in range(1, 100))
    with raw._target.dial() as connection:
        connection.send(p.encode(p.Fetch(next(grant for grant in grants if grant.pool.name == p.MESSAGE_POOL).grant)))
        return socket.recv_fds(connection, KiB, 1)[1][0]


@pytest.mark.parametrize("where", ["ledger", "messages", "both"])
def test_garbage_in_shared_memory_does_not_stop_the_daemon(target, children, where):
    """The clients are lost, since they trust what they share, so this process never becomes a full one."""
    holders = [children.talk(hold_some_of_everything, target.address, method="fork") for _ in range(4)]
    assert all(receive(pipe) == "holding" for _, pipe in holders)
    raw, rng = Raw(target), np.random.default_rng(7)
    with target.dial() as connection:
        connection.send(p.encode(p.Hello()))
        files = {"ledger": socket.recv_fds(connection, KiB, 1)[1][0], "messages": message_segment(raw)}
    parts = [words for name, fd in files.items() if where in (name, "both") for words in shared_words(fd)]
    for fd in files.values():
        os.close(fd)
    assert parts
    pools = [raw.call(p.FindPool(name)).id for name in ("host", p.MESSAGE_POOL)]
    names = [(space, name) for space in ("store", "queue", "topic") for name in raw.call(p.ListNames(space))]
    for turn, (space, name) in enumerate(random.Random(7).sample(names, len(names))):
        for words in parts:
            scribble(rng, words, turn / 500)
        if turn % 25 == 10:
            holders.pop()[0].kill()
        named = raw.call(p.LookUp(space, name))
        requests = [p.GetStatus(), p.Collect(0), p.MakeRoom(pools[turn % 2], 512 << turn % 8, True)]
        requests += [p.DeleteChannel(space, name, named.block, named.generation), p.Unbind(space, name)]
        for request in requests:
            raw.call(request)
    wait_until(lambda: raw.call(p.GetStatus()).clients == 0)
    for pool in pools:
        raw.call(p.Trim(pool))


def test_status_survives_a_subscriber_that_is_listed_twice(target):
    topic, raw = target.client.topic("topic"), Raw(target)
    with topic.subscribe(), topic.subscribe(), open(message_segment(raw), "r+b") as file:
        words = np.frombuffer(mmap.mmap(file.fileno(), 0), np.uint64)
        named = raw.call(p.LookUp("topic", "topic"))
        cells = (target.client._session.acquire(named.block, named.generation).place[2] + 256) // 8
        second = words[cells + 1]
        assert words[cells] and second
        words[cells + 1] = words[cells]
        assert len(raw.call(p.GetStatus()).topics[0].subscribers) == 1
        words[cells + 1] = second


def test_garbage_in_a_messages_list_is_not_counted(target):
    target.client.store["value"] = target.client.pool("host").empty(4 * KiB), bytes(MiB)
    raw = Raw(target)
    with open(message_segment(raw), "r+b") as file:
        words = np.frombuffer(mmap.mmap(file.fileno(), 0), np.uint64)
    named = raw.call(p.LookUp("store", "value"))
    listed = target.client._session.acquire(named.block, named.generation).place[2] // 8
    assert words[listed] == 1
    words[listed] = 1 << 40
    assert raw.call(p.GetStatus()).values[0].bytes == 4 * KiB


# Limits


@pytest.fixture
def many_descriptors():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    if limits[1] < 2 * MAX_CLIENTS:
        pytest.skip(f"needs {2 * MAX_CLIENTS} descriptors, and the hard limit is {limits[1]}")
    resource.setrlimit(resource.RLIMIT_NOFILE, (limits[1], limits[1]))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_a_thousand_clients_are_served_at_once(many_descriptors, target, children):
    process, _pipe = children.talk(receive, method="fork")  # one life for them all
    crowd = [Raw(target, pages=1) for _ in range(1000)]
    with open(os.pidfd_open(process.pid)) as pidfd:
        for raw in crowd:
            socket.send_fds(raw.connection, [p.encode(p.Born("one of many"))], [pidfd.fileno()])
            hear(raw.connection, p.Adopted)
            raw.dealer.send(raw.encode(p.ListPools()))
    assert {answer(raw.dealer) for raw in crowd} == {"Reply"}
    witness = Raw(target)
    assert witness.call(p.GetStatus()).clients == 1000
    process.kill()
    wait_until(lambda: witness.call(p.GetStatus()).clients == 0)
    target.serves_others()


def test_one_client_too_many_is_refused_until_another_leaves(many_descriptors, target):
    crowd = [Raw(target, pages=1) for _ in range(MAX_CLIENTS)]
    with pytest.raises(ipcmem.PoolExhausted, match="limit of 4,000 clients"):
        ipcmem.connect(target.address)
    read_to_the_end(crowd.pop().connection)
    target.serves_others()


def test_one_pool_too_many_is_refused_until_another_goes(target):
    register = functools.partial(target.client.register_pool, kind="host", capacity=MiB)
    pools = [register(f"pool {number}") for number in range(keeper.MAX_POOLS)]
    with pytest.raises(ipcmem.PoolExhausted, match="limit of 256 pools"):
        register("one more")
    target.client.remove_pool(pools[7])
    assert holds(register("one more").copy_from(pattern(4)), 4)


def test_one_name_too_many_is_refused_until_another_goes(start):
    client = start("from ipcmem.server import names; names.MAX_NAMES = 50").client
    client.store.update({str(number): number for number in range(50)})
    for name_one in (client.queue, client.topic, lambda name: client.store.put(name, 0)):
        with pytest.raises(ipcmem.IpcMemError, match="limit of 50 names"):
            name_one("one more")
    client.store["0"] = "a replacement needs no new name"
    del client.store["1"]
    client.store["one more"] = 1


def test_the_daemon_checks_names_itself(target):
    raw = Raw(target)
    for name in ("", "x" * 256, "é" * 128, "new\nline"):
        for request in (p.Bind("store", name, 0, 1), p.RegisterPool(p.PoolSettings(name, "host"))):
            with pytest.raises(ValueError, match="1 to 255 bytes"):
                raw.call(request)
    assert raw.call(p.RegisterPool(p.PoolSettings("x" * 255, "host"))).name == "x" * 255


def test_an_object_nested_too_deeply_is_refused_and_keeps_nothing(client, host):
    def nested(depth):
        return functools.reduce(lambda inner, _: [inner], range(depth), host.copy_from(pattern(5)))

    queue = client.queue()
    for send in (client.share, queue.put, functools.partial(client.store.put, "deep")):
        with pytest.raises(RecursionError):
            send([host.empty(KiB), nested(200_000)])
    assert queue.empty() and "deep" not in client.store
    queue.put(nested(200))
    assert holds(functools.reduce(lambda outer, _: outer[0], range(200), queue.get()), 5)


def test_a_million_buffers_live_at_once(target):
    pool = target.client.register_pool("small", kind="host", capacity=512 * MiB)
    buffers = [pool.empty(512) for _ in range(1_000_000)]
    assert pool.stats().buffers == len(buffers)
    target.serves_others()
    buffers.clear()
    assert pool.stats().used == 0


def test_one_buffer_too_many_is_refused_until_another_goes(start):
    pool = start("from ipcmem.ledger import keeper; keeper.MAX_SHELVES = 16").client.pool("host")
    buffers = [pool.empty(1) for _ in range(16 * 64)]
    with pytest.raises(ipcmem.PoolExhausted, match="limit of 1,024 buffers"):
        pool.empty(1)
    buffers.pop()
    pool.empty(1)


def test_more_references_than_the_ledger_has_are_refused(target):
    with pytest.raises(ipcmem.PoolExhausted, match="limit of 16,777,216 references"):
        Raw(target).call(p.GrantPages(keeper.MAX_PAGES + 1))
    with pytest.raises(ipcmem.PoolExhausted, match="limit of 16,777,216 references"):
        Raw(target, pages=keeper.MAX_PAGES + 1)
    target.serves_others()
