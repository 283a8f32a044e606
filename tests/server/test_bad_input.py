"""Nothing that a client sends may crash the daemon, hang it, or keep it from the others."""

import contextlib
import math
import mmap
import os
import random
import signal
import socket
import subprocess
import threading
import uuid
from pathlib import Path

import msgspec
import pytest
import zmq

import ipcmem
from ipcmem import protocol as p
from ipcmem.client.memory.tickets import reduce_buffer
from ipcmem.server import ledger
from ipcmem.system import linux
from tests.support import PATIENCE, KiB, MiB, descriptors, finish, holds, pattern, suspend, wait_until
from tests.support.raw_clients import PREFIX, Raw, answer, hear, read_to_the_end

BLOCKS = ledger.MAX_GROUPS * 64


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
WORDS = ["", "a", "b", "host", "memfd", "pinned", "cuda:", "cuda:-1", *p.OWN_POOLS, "\0", "%s\n", "é" * 200]
WORDS += ["x" * 5000, str(uuid.UUID(int=1))]


def wild(rng, kind):
    """A value of a type of the protocol's, from the ends of its range."""
    types = msgspec.inspect
    match kind:
        case types.StructType():
            return kind.cls(*(wild(rng, field.type) for field in kind.fields))
        case types.ListType() if isinstance(kind.item_type, types.TupleType):
            return [(rng.choice(SIZES), rng.choice([0, 1, 3, (1 << 32) - 1])) for _ in range(rng.randrange(3))]
        case types.ListType():
            return [wild(rng, kind.item_type) for _ in range(rng.randrange(3))]
        case types.TupleType():
            return tuple(wild(rng, item) for item in kind.item_types)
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
    kinds = [kind for kind in msgspec.inspect.type_info(p.ANY_REQUEST).types if kind.cls not in (p.Stop, *without)]
    return [wild(rng, rng.choice(kinds)) for _ in range(count)]


def test_every_mangled_request_gets_an_answer(target):
    raw, rng, answers = Raw(target), random.Random(1), set()
    for number, request in enumerate(wild_requests(1, 2000, without=[p.MakeRoom, p.Stock, p.GrantPages])):
        data = raw.encode(request)
        raw.dealer.send(rng.choice([mutated(rng, data)] * 4 + [PREFIX + rng.randbytes(20), rng.randbytes(20)]))
        answers.add(answer(raw.dealer))
        if number % 500 == 0:
            target.serves_others()
    assert {"Reply", "ProtocolError", "AccessDenied"} <= answers


@pytest.mark.unaudited("it gives names to blocks of the wrong kind")
def test_every_request_with_wild_values_gets_an_answer(start):
    impatient = "from ipcmem.server.memory import shrinking; shrinking._UNMAP_SECONDS = 0"
    target = start(impatient)  # a raw client unmaps nothing
    kept, queue = target.client.pool("host").copy_from(pattern(2)), target.client.queue()
    queue.put(kept)
    raw, answers, too_large = Raw(target), set(), p.MakeRoom(kept.pool._info.id, 1 << 62, True)
    for number, request in enumerate([too_large, *wild_requests(4, 2000, without=[p.DeleteChannel, p.GrantPages])]):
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


@pytest.mark.unaudited("it gives names to blocks of the wrong kind")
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
    with open(os.devnull) as null, open(linux.pidfd_open(os.getpid())) as pidfd:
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


@pytest.mark.parametrize("unread", [False, True])
@pytest.mark.parametrize("execs", [False, True])
def test_a_client_that_hangs_up_right_after_its_pidfd_lives_unless_it_has_let_the_ledger_go(target, execs, unread):
    witness, connection = Raw(target), target.dial()
    target.serves_others()  # so this process has the ledger mapped, and is a client
    connection.send(p.encode(p.Hello(pages=1)))
    welcome = p.decode(connection.recv(1 << 18, socket.MSG_PEEK * unread), p.Welcome)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as other:
        suspend(target.pid)
        with connection, open(linux.pidfd_open(other.pid if execs else os.getpid())) as pidfd:
            socket.send_fds(connection, [p.encode(p.Born("hasty"))], [pidfd.fileno()])
        os.kill(target.pid, signal.SIGCONT)

        def is_admitted():
            witness.dealer.send(p.encode(p.Call(welcome.token, p.ListPools())))
            return answer(witness.dealer) == "Reply"

        wait_until(lambda: not is_admitted() if execs else witness.call(p.GetStatus()).clients == 2)
        assert is_admitted() != execs


def test_a_connection_that_says_nothing_is_dropped(start):
    target = start("from ipcmem.server.transport import admission; admission._GREETING_SECONDS = 0.01")
    assert target.dial().recv(1) == b""


# Tickets


def load_mangled_tickets(address):
    rng, outcomes = random.Random(6), set()
    buffer = ipcmem.connect(address).pool("host").copy_from(pattern(3))
    for number in range(5000):
        load, (ticket, *view) = reduce_buffer(buffer)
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
        loaded = ipcmem._load(reduce_buffer(buffer)[1][0], shape, "uint8", offset, strides)
        with pytest.raises(ValueError, match="outside its buffer"):
            loaded.numpy()
    assert holds(buffer, 3)


def test_a_mangled_ticket_loads_and_gives_its_buffer_or_an_error(target, children):
    finish(children.start(load_mangled_tickets, target.address))
    assert target.client.pool("host").stats().used == 0
