"""A process that is short of descriptors or memory, or is interrupted, gets a clear error and loses no item."""

import contextlib
import functools
import os
import re
import resource
import signal
import threading
import time
from pathlib import Path

import pytest

from ipcmem.protocol import GrantCounter
from tests.support import (
    ROOT,
    TAKERS,
    Loads,
    MiB,
    finish,
    pattern,
    python,
    receive,
    use_up_descriptors,
    wait_until,
    write_counter,
)


def ring_once(marker, hide):
    if not os.path.exists(marker):
        Path(marker).touch()
        try:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
            time.sleep(60)
        except TimeoutError as error:
            if hide:
                raise RuntimeError("a library's own words") from error
            raise
    return "loaded"


def ring_without_a_frame(number, frame):
    del number, frame
    raise TimeoutError


class Watchdog:
    def ring(self, *_):
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)
        raise TimeoutError


@pytest.mark.parametrize("how", TAKERS)
@pytest.mark.parametrize("hide", [False, True])
@pytest.mark.parametrize("handler", [ring_without_a_frame, functools.partial(Watchdog().ring, 1)], ids=["del", "once"])
def test_an_exception_from_a_signal_handler_leaves_the_item(client, tmp_path, how, hide, handler):
    q = client.queue(max_deliveries=1)
    q.put(Loads(ring_once, str(tmp_path / "rang"), hide))
    previous = signal.signal(signal.SIGUSR1, handler)
    try:
        with pytest.raises(RuntimeError if hide else TimeoutError):
            TAKERS[how](q)
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert TAKERS[how](q) == "loaded" and not q.dropped


def test_a_handler_that_uninstalls_itself_leaves_an_array_that_waits_for_its_fence(client, host):
    session, q, buffer = client._session, client.queue(dead_letter=False), host.copy_from(pattern(1))
    array, counter = buffer.numpy(), session.link.call(GrantCounter())
    buffer._reference.add_fences((write_counter(session, counter, 1, 0),))
    q.put(array)
    previous, main = signal.signal(signal.SIGUSR1, Watchdog().ring), threading.get_ident()
    threading.Thread(target=lambda: wait_until(q.empty) and signal.pthread_kill(main, signal.SIGUSR1)).start()
    try:
        with pytest.raises(TimeoutError):
            q.get()
    finally:
        signal.signal(signal.SIGUSR1, previous)
        write_counter(session, counter, 1, 1)
    assert (q.get_nowait() == pattern(1)).all()


def test_what_the_caller_was_handling_is_no_excuse_for_a_bad_item(client):
    q = client.queue()
    q.put(Loads(int, "never"))
    try:
        raise OSError(24, "too many open files, earlier")
    except OSError:
        with pytest.raises(ValueError, match="never"):
            q.get_nowait()
    assert q.empty() and q.dropped == 1


def open_a_file():
    with contextlib.suppress(OSError), open(os.devnull):
        return "loaded"
    raise ImportError("a library's own words")


def use_up_memory():
    size = int(re.search(r"VmSize:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (size + 20 * MiB, before[1]))
    return lambda: resource.setrlimit(resource.RLIMIT_AS, before)


def take_in_a_shortage(pipe, q, how, use_up):
    q.get()
    message = q._channel.take(0)
    message.open()  # maps the message, but not yet an array
    message.give_back()
    mend, errors = use_up(), []
    for _ in range(4):
        try:
            TAKERS[how](q)
        except Exception as error:
            errors.append(type(error))
    mend()
    pipe.send((errors, len(TAKERS[how](q)), q.dropped))


@pytest.mark.parametrize("how", ["get", "claim"])
@pytest.mark.parametrize(
    ("make", "use_up", "error", "length"),
    [
        (lambda _: pattern(1, 40 * MiB), use_up_descriptors, OSError, 40 * MiB),
        (lambda _: Loads(open_a_file), use_up_descriptors, ImportError, len("loaded")),
        (lambda _: pattern(1, 40 * MiB), use_up_memory, OSError, 40 * MiB),
        (lambda _: bytes(40 * MiB), use_up_memory, MemoryError, 40 * MiB),
        (lambda client: client.share(pattern(1, 40 * MiB)), use_up_memory, OSError, 40 * MiB),
    ],
    ids=["descriptors to map", "descriptors to unpickle", "memory to map", "memory to unpickle", "to map a Shared"],
)
def test_an_item_outlasts_its_receivers_shortage(client, children, how, make, use_up, error, length):
    q = client.queue(max_deliveries=1)
    q.put("warm")
    q.put(make(client))
    receiver, pipe = children.talk(take_in_a_shortage, q, how, use_up)
    assert receive(pipe) == ([error] * 4, length, 0)
    finish(receiver)


NEAR_THE_LIMIT = """
import os, sys, ipcmem.client
from tests.support import use_up_descriptors
for spare in range(20):
    if not (child := os.fork()):
        use_up_descriptors(spare)
        try:
            ipcmem.connect(sys.argv[1]).pool("host").zeros(1)
            print("ok", flush=True)
        except OSError as error:
            print(error.errno, flush=True)
        os._exit(0)
    assert not os.waitpid(child, 0)[1], spare
"""


def test_near_the_descriptor_limit_a_call_works_or_says_so(daemon):
    outcomes = python(NEAR_THE_LIMIT, daemon.address, cwd=ROOT).stdout.split()
    assert len(outcomes) == 20 and set(outcomes) == {"24", "ok"} and outcomes[-1] == "ok"


AFTER_MAIN = """
import asyncio, sys, threading, numpy, ipcmem
q = ipcmem.connect(sys.argv[1]).queue()
async def both():
    return (await asyncio.gather(q.aget(60), q.aput(numpy.ones(1 << 20))))[0].sum()
def late():
    threading.main_thread().join()
    print(asyncio.run(both()))
threading.Thread(target=late).start()
"""


def test_asyncio_works_in_a_thread_after_the_main_thread_has_returned(daemon):
    assert python(AFTER_MAIN, daemon.address).stdout == f"{float(1 << 20)}\n"


def test_closed_standard_streams_never_become_shared_memory():
    code = """
import os, ipcmem
os.closerange(0, 3)
with ipcmem.Daemon() as daemon:
    os.closerange(0, 3)
    ipcmem.connect(daemon.address).pool("host").zeros(1)
    os._exit(any(os.readlink(f"/proc/self/fd/{fd}") != os.devnull for fd in range(3)))
"""
    assert python(code, check=False).returncode == 0
