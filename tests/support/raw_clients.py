"""A daemon of a test's own, and clients that send it whatever they are told to."""

import contextlib
import functools
import os
import socket
import subprocess
from unittest import mock

import msgspec
import numpy as np
import zmq

import ipcmem
from ipcmem import protocol as p
from ipcmem.daemon import launch as launcher
from ipcmem.settings.address import Address
from tests.support import PATIENCE, KiB, pattern, wait_until
from tests.support.audit import audited

PREFIX = p.encode(p.Stop())[:8]


class Target:
    """A daemon of the test's own, and ways to reach it that leave out the client's checks."""

    def __init__(self, address, process, log, stack):
        self.address, self._process, self._log, self._stack = address, process, log, stack
        self._context = zmq.Context()
        self._context.set(zmq.MAX_SOCKETS, 2048)
        stack.callback(self._context.destroy, linger=0)

    @functools.cached_property
    def client(self):
        return ipcmem.connect(self.address)

    @functools.cached_property
    def pid(self):
        """The server's."""
        return self.client._session.link.call(p.GetStatus()).server_pid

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
        assert self._process.poll() is None, f"the daemon's exit code is {self._process.returncode}"
        assert "Traceback" not in (log := self._log.read_text()) and "starting another" not in log, log[-3000:]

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


def answer(dealer):
    """The reply's kind: "Reply", or the name of an error that the daemon meant to raise."""
    reply = msgspec.msgpack.decode(dealer.recv()[len(PREFIX) :])
    assert "the daemon failed" not in reply.get("text", "")
    return reply.get("error", reply["type"])


def launch_holder(setup, *options, **popen):
    """Each of its servers first runs that code."""
    with mock.patch.object(launcher, "_SERVER_MAIN", f"{setup}\n{launcher._SERVER_MAIN}"):
        return subprocess.Popen(launcher._holder_command(["serve"], list(options)), **popen)


def launch(address, log, stack, setup, *options, gpu=False):
    """Starts a daemon, after some code that lowers its limits. Without `gpu`, it sees none."""
    env = os.environ | ({} if gpu else {"CUDA_VISIBLE_DEVICES": ""})
    with log.open("w") as errors:
        process = launch_holder(setup, "--address", address, *options, stderr=errors, env=env)
    stack.callback(process.wait)
    stack.callback(process.kill)
    wait_until(lambda: "listening" in log.read_text() or process.poll() is not None)
    target = Target(address, process, log, stack)
    target.check()
    stack.enter_context(audited(address))
    stack.callback(target.check)
    return target
