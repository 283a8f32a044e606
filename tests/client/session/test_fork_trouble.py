"""Whatever fails while a fork is prepared, the child keeps its bytes or fails when it uses them."""

import os
import shutil
import signal
import sys
import threading
import time

import pytest

import ipcmem
from ipcmem.client.session import fork, session
from ipcmem.client.transport.link import Link
from ipcmem.system import forking
from tests.support import (
    churn,
    finish,
    holds,
    in_a_child,
    pattern,
    python,
    receive,
    suspend,
    use_up_descriptors,
    wait_until,
)

KEPT, WRONG, RAISED, CRASHED = 0, 7, 8, -signal.SIGSEGV


def fork_and_overwrite(pool, trouble, through):
    """How a child ends that reads an inherited buffer, after its parent has dropped that and filled the pool."""
    buffer = pool.copy_from(pattern(1))
    view, (wait, go), (has_forked, forked) = buffer.numpy(), os.pipe(), os.pipe()
    mend = trouble(pool)
    if not (child := os.fork()):
        try:
            if not (grandchild := os.fork()):
                os._exit(0)
            os.waitpid(grandchild, 0)
            os.write(forked, b"x")
            os.read(wait, 1)
            os._exit(KEPT if ((view if through == "view" else buffer.numpy()) == pattern(1)).all() else WRONG)
        finally:
            os._exit(RAISED if isinstance(sys.exception(), ipcmem.StaleBuffer) else 1)
    if mend:
        mend()
    os.read(has_forked, 1)
    pool.stats()  # a sweep, which would free what the child does not hold
    del buffer, view
    churn(pool)
    os.write(go, b"x")
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def no_descriptor(pool):
    return use_up_descriptors()


def stopped_daemon(pool):
    pid = pool._session.link.call(ipcmem.protocol.GetStatus()).server_pid
    fork._ANSWER_SECONDS = 0.2
    suspend(pid)
    return lambda: os.kill(pid, signal.SIGCONT)


def cleaned_directory(pool):
    fork._ANSWER_SECONDS = 60
    shutil.rmtree(os.path.dirname(pool._session.link.address.path))


def interrupt(owner, name, times, error=KeyboardInterrupt):
    original, left = getattr(owner, name), [times]

    def interrupted(*arguments):
        left[0] -= 1
        if left[0] >= 0:
            raise error
        return original(*arguments)

    setattr(owner, name, interrupted)


def one_ctrl_c(pool):
    interrupt(Link, "sibling", 1)


def one_alarm(pool):
    interrupt(Link, "sibling", 1, TimeoutError)


def ctrl_c_held_down(pool):
    interrupt(Link, "sibling", 2)


def ctrl_c_in_the_child(pool):
    interrupt(Link, "announce", 2)


def ctrl_c_after_an_earlier_fork(pool):
    """What was prepared for the earlier child is left lying, and must not serve this one."""
    interrupt(Link, "close", 4)
    if not (earlier := os.fork()):
        os._exit(0)
    os.waitpid(earlier, 0)
    wait_until(lambda: pool._session.link.call(ipcmem.protocol.GetStatus()).clients == 1)


def flood_after_the_hook(pool):
    """More new references than the child has records for."""
    fork._SPARE_RECORDS, held, prepare = 2, [], fork._prepare

    def prepare_then_allocate(*arguments):
        prepare(*arguments)
        held.extend(pool.empty(1) for _ in range(600))

    fork._prepare = prepare_then_allocate


def report(pipe, address, trouble, through):
    pool = ipcmem.connect(address).pool("host")
    outcome = fork_and_overwrite(pool, trouble, through)
    (other := threading.Thread(target=lambda: session.opening.acquire())).start()
    other.join()  # the fork has left no lock taken
    pipe.send(outcome)


@pytest.mark.parametrize(
    ("trouble", "through", "outcome"),
    [
        (no_descriptor, "view", CRASHED),
        (no_descriptor, "buffer", RAISED),
        (stopped_daemon, "view", CRASHED),
        (cleaned_directory, "view", KEPT),
        (one_ctrl_c, "buffer", KEPT),
        (one_alarm, "view", KEPT),
        (ctrl_c_held_down, "view", CRASHED),
        (ctrl_c_in_the_child, "buffer", KEPT),
        (ctrl_c_after_an_earlier_fork, "view", CRASHED),
        (flood_after_the_hook, "view", CRASHED),
    ],
)
def test_the_child_never_reads_another_buffers_bytes(own_daemon, children, trouble, through, outcome):
    process, pipe = children.talk(report, own_daemon.address, trouble, through)
    assert receive(pipe) == outcome
    finish(process)


def daemonize(pipe, pool):
    view = pool.copy_from(pattern(2)).numpy()
    os.closerange(3, pipe.fileno())
    os.closerange(pipe.fileno() + 1, 4096)
    if not os.fork():
        pipe.recv()
        pipe.send((view == pattern(2)).all())
    os._exit(0)


def test_a_process_that_has_closed_its_sockets_does_not_take_the_daemon_for_dead(host, children):
    parent, pipe = children.talk(daemonize, host)
    parent.join()
    churn(host)
    pipe.send("now")
    assert receive(pipe)


def fork_after_a_slow_finalizer(pipe, pool):
    def out_of_time(session, until):
        if until <= time.monotonic():  # as the daemon's answer would be, after a finalizer had taken that time
            raise ipcmem.DaemonUnavailable("did not answer in time")
        return child_link(session, until)

    child_link, fork._child_link, fork._ANSWER_SECONDS, fork._LAST_TRY_SECONDS = fork._child_link, out_of_time, 0, 60
    buffer = pool.copy_from(pattern(1))
    os.waitpid(in_a_child(lambda: pipe.send(holds(buffer, 1) and pool.zeros(1).nbytes == 1)), 0)


def test_a_fork_whose_time_went_elsewhere_still_asks_the_daemon(host, children):
    assert receive(children.talk(fork_after_a_slow_finalizer, host)[1])


def fork_with_a_gpu_open(pipe, device):
    forking._WSL_GPU, forking._OPENED_BY_CUDA = device, (device,)
    opened = [os.open(device, os.O_RDONLY) for _ in range(2)]
    use_up_descriptors()
    if not os.fork():
        pipe.send((forking.is_cuda_lost(), [os.readlink(f"/proc/self/fd/{fd}") for fd in opened]))
        os._exit(0)
    os.wait()


def test_the_child_lets_go_of_the_gpus_device_with_no_descriptor_to_spare(children, tmp_path):
    (device := tmp_path / "dxg").touch()
    _, pipe = children.talk(fork_with_a_gpu_open, str(device.resolve()))
    assert receive(pipe) == (True, [os.devnull] * 2)


INTERRUPTED = """
import _thread, contextlib, os, random, sys, threading  # whose own hooks would take the interrupt
os.register_at_fork(after_in_child=_thread.interrupt_main)
from ipcmem.system import forking
forking._WSL_GPU, forking._OPENED_BY_CUDA = sys.argv[1], (sys.argv[1],)
parent, fd = os.getpid(), os.open(sys.argv[1], os.O_RDONLY | os.O_CREAT)
with contextlib.suppress(KeyboardInterrupt):
    os.fork() and os.wait()
if os.getpid() != parent:
    print(forking.is_cuda_lost(), os.readlink(f"/proc/self/fd/{fd}"))
"""


def test_ctrl_c_cannot_keep_the_child_from_letting_go_of_the_gpus_device(tmp_path):
    assert python(INTERRUPTED, str(tmp_path.resolve() / "dxg")).stdout == f"True {os.devnull}\n"
