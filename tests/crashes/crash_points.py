"""Kills or stops a real process before each shared write of an operation, and checks what the others see.

A program, since it needs a build with crash points: test_crash_points.py makes one and runs it.
"""

import gc
import itertools
import logging
import multiprocessing
import os
import signal
import sys

import ipcmem
from ipcmem import protocol
from tests.crashes.cases import CASES
from tests.support import KiB, holds, in_a_child, pattern, wait_until
from tests.support.audit import assert_nothing_leaked
from tests.support.faulty_build import countdown_for

crash = countdown_for("ipcmem.client.")


def be_the_victim(case, say, step, signal_number):
    case.prepare()
    crash[:] = os.getpid(), signal_number, step
    case.act(say)
    os._exit(0)  # before anything that it holds is dropped


def interrupt_at(client, kind, step, signal_number):
    """Returns False if the operation has fewer steps."""
    case, (heard, spoken) = kind(client), multiprocessing.Pipe(duplex=False)
    victim = in_a_child(be_the_victim, case, spoken.send, step, signal_number)
    status = os.waitpid(victim, os.WUNTRACED)[1]
    stopped, killed = os.WIFSTOPPED(status), os.WIFSIGNALED(status)
    assert stopped or (os.WTERMSIG(status) == signal.SIGKILL if killed else status == 0)
    try:
        case.pool.stats()  # a sweep
        case.meanwhile()
        case.pool.stats()
        case.bystanders = [case.pool.copy_from(pattern(50 + n)) for n in range(16)]
    finally:
        if stopped:
            os.kill(victim, signal.SIGCONT)
    assert not stopped or os.waitpid(victim, 0)[1] == 0, "the victim saw something wrong"
    wait_until(lambda: client._session.link.call(protocol.GetStatus()).clients == 1)
    said = []
    while heard.poll():
        said.append(heard.recv())
    case.check(said, killed)
    assert all(holds(buffer, 50 + n) for n, buffer in enumerate(case.bystanders)), "a wrong byte"
    return stopped or killed


def main(signal_name, *names):
    """Prints each case's number of points."""
    logging.disable(logging.WARNING)
    with ipcmem.Daemon() as daemon:
        client = ipcmem.connect(daemon.address)
        client.pool("host").zeros(4 * KiB)
        gc.freeze()
        for kind in (kind for kind in CASES if kind.__name__ in names):
            for step in itertools.count(1):
                try:
                    interrupted = interrupt_at(client, kind, step, getattr(signal, signal_name))
                    assert_nothing_leaked(client)
                except BaseException:
                    print(f"{kind.__name__} at step {step}:", file=sys.stderr)
                    raise
                if not interrupted:
                    break
            print(kind.__name__, step - 1, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
