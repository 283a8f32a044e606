"""ipcmem in somebody else's program: beside other libraries' hooks and handlers, at its exit, and on other versions."""

import re
import signal
import sysconfig

import pytest

from tests.support import python

WRITE = """
import ctypes, faulthandler, mmap, os, resource, signal, sys, threading, numpy as np, ipcmem
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
store = ipcmem.connect(sys.argv[1]).store
def read():
    store["value"] = np.ones(100_000)
    return store.pop("value")
def write(array):
    ctypes.memset(array.ctypes.data, 0, 8)
"""
FAULTS = {
    "a write": ("write(read())", 1, 0),
    "by many threads": ("a = read(); [threading.Thread(target=write, args=(a,)).start() for _ in range(8)]", 1, 0),
    "after faulthandler": ("faulthandler.enable(); write(read())", 1, 1),
    "before faulthandler": ("a = read(); faulthandler.enable(); write(a)", 1, 1),
    "a null pointer": ("a = read(); ctypes.string_at(0)", 0, 0),
    "one with faulthandler": ("faulthandler.enable(); a = read(); ctypes.string_at(0)", 0, 1),
    "another's mapping": ("a = read(); write(np.frombuffer(mmap.mmap(-1, 4096, prot=mmap.PROT_READ)))", 0, 0),
    "a signal": ("a = read(); os.kill(os.getpid(), signal.SIGSEGV)", 0, 0),
    "a signal to this thread": ("a = read(); signal.raise_signal(signal.SIGSEGV)", 0, 0),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_only_a_write_to_read_only_memory_is_explained_and_every_fault_ends_as_it_would(client, fault):
    code, ours, faulthandlers = FAULTS[fault]
    done = python(WRITE + code, client.address, check=False)
    assert done.returncode == -signal.SIGSEGV
    assert len(re.findall(r"^ipcmem: .*read-only.*writable=True.$", done.stderr, re.MULTILINE)) == ours
    assert done.stderr.count("Fatal Python error") == faulthandlers


def test_the_programs_own_handler_still_runs(client):
    code = "signal.signal(signal.SIGSEGV, lambda *_: print('mine')); a = read(); signal.raise_signal(signal.SIGSEGV)"
    assert python(WRITE + code, client.address).stdout == "mine\n"


REDUCER = """
import pickle, sys
from multiprocessing.reduction import ForkingPickler
def install():
    former = getattr(ForkingPickler, "reducer_override", lambda self, obj: NotImplemented)
    is_lambda = lambda obj: getattr(obj, "__name__", "") == "<lambda>"
    ForkingPickler.reducer_override = lambda self, obj: (int, (7,)) if is_lambda(obj) else former(self, obj)
sys.argv[1] == "before" and install()
import torch, ipcmem, ipcmem.torch.multiprocessing as mp
pooled = ipcmem.connect().pool("host").zeros(8).torch()
sys.argv[1] == "after" and install()
number, twin = pickle.loads(ForkingPickler.dumps([lambda: 0, pooled]))
assert number == 7 and twin.data_ptr() == pooled.data_ptr() and ipcmem.buffer_of(twin)
q = mp.SimpleQueue()
q.put([lambda: 0]), q.put([lambda: 0, fresh := torch.ones(3)])
assert q.get() == [7] and q.get()[0] == 7 and ipcmem.buffer_of(fresh)
"""


@pytest.mark.parametrize("when", ["before", "after"])
def test_another_librarys_reducer_keeps_its_say_also_in_the_drop_in(client, torch, when):
    assert not python(REDUCER, when, env={"IPCMEM_ADDRESS": client.address}).stderr


LATE = """
import os, sys, ipcmem
client = ipcmem.connect(sys.argv[1])
buffer, q, topic = client.pool("host").zeros(8), client.queue(), client.topic()
q.put(buffer)
(claim := q.claim()).__enter__()
kept = [topic.subscribe(), buffer.allocation_handle(), buffer.numpy(), client.share(buffer), claim, q.dead_letter]
topic.publish(buffer)
setattr(sys.modules[sys.argv[2]], "kept", [*kept, *(m for name, m in sys.modules.items() if "ipcmem" in name), os])
"""


@pytest.mark.parametrize("keeper", ["os", "sys", "builtins"])
def test_what_lives_until_the_very_end_goes_quietly(client, keeper):
    assert not python(LATE, client.address, keeper).stderr


OLD_TORCH = """
import sys, torch
torch.__version__ = "2.3.1+cpu"
import ipcmem
from multiprocessing.reduction import ForkingPickler
client = ipcmem.connect(sys.argv[1])
pool, tensor = client.pool("host"), torch.ones(3)
for call in (lambda: ipcmem.torch, pool.empty(1).torch, lambda: pool.copy_from(tensor), lambda: client.share(tensor)):
    try:
        call()
    except ImportError as error:
        print(error)
print(ForkingPickler.loads(ForkingPickler.dumps(tensor)).tolist())
"""


def test_a_torch_that_is_too_old_is_refused_and_otherwise_left_alone(client, torch):
    said = python(OLD_TORCH, client.address).stdout.splitlines()
    assert said == ["ipcmem needs torch 2.4 or later, and this is 2.3.1+cpu"] * 4 + ["[1.0, 1.0, 1.0]"]


@pytest.mark.skipif(not sysconfig.get_config_var("Py_GIL_DISABLED"), reason="needs a free-threaded Python")
def test_a_python_whose_gil_is_forced_off_is_refused():
    for options in ({"flags": ["-X", "gil=0"]}, {"env": {"PYTHON_GIL": "0"}}):
        assert "ImportError: ipcmem needs the GIL" in python("import ipcmem", check=False, **options).stderr
