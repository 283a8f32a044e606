"""The native halves of the client's classes, compiled as one unit so that they can inline each other.

Each included file lies beside its Python half, and a class has the same name in both.

Each operation is one native call. Whatever can run Python code, and so raise KeyboardInterrupt or let
another thread in, happens before its first shared write; its result is an object whose C destructor gives the
reference back. The GIL guards the private state, so nothing here takes a lock.
"""

cimport cython
cimport numpy as cnp
from cpython.buffer cimport PyBUF_READ, PyBuffer_FillInfo, PyObject_GetBuffer
from cpython.bytearray cimport PyByteArray_FromStringAndSize
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cpython.exc cimport PyErr_CheckSignals, PyErr_Clear
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.memoryview cimport PyMemoryView_FromMemory, PyMemoryView_GET_BUFFER
from cpython.ref cimport Py_INCREF, Py_XDECREF, PyObject
from libc.errno cimport errno as c_errno
from libc.signal cimport SIGSEGV
from libc.stdint cimport uintptr_t
from libc.stdlib cimport calloc, free, malloc, realloc
from libc.string cimport memcmp, memcpy, memset, strlen
from posix.mman cimport MADV_DONTNEED, MAP_ANONYMOUS, MAP_FAILED, MAP_NORESERVE, MAP_PRIVATE, PROT_NONE, PROT_READ
from posix.mman cimport PROT_WRITE, madvise, mmap, mprotect, munmap
from posix.signal cimport SA_SIGINFO, SIG_SETMASK, sigaction, sigaction_t, sigfillset, siginfo_t, sigset_t
from posix.time cimport nanosleep, timespec
from posix.unistd cimport close, write

from ipcmem.interop.capsule cimport DLPACK_CPU, DLPACK_CUDA, Exchange, Tensor, exchange_of, manage
from ipcmem.ledger.layout cimport *
from ipcmem.ledger.mapping cimport map_sparse
from ipcmem.ledger.queue_steps cimport *
from ipcmem.ledger.steps cimport *

import copy
import copyreg
import errno
import operator
import os
import sys
from collections import deque
from multiprocessing.reduction import ForkingPickler
from pickle import Pickler, Unpickler, UnpicklingError, dumps, loads
from queue import Empty, Full
from signal import NSIG as SIGNAL_COUNT, getsignal
from threading import RLock
from types import FunctionType

from ipcmem.system import forking as gpu_forking
from ipcmem.system.descriptors import require_spare
from ipcmem.system.driver import USE_SPAWN
from ipcmem.errors import CudaUnavailable, DaemonUnavailable, IncompleteBuffer, Overdue, PoolExhausted, ShutDown
from ipcmem.errors import StaleBuffer, Unreachable
from ipcmem.interop import capsule, dtypes, libraries, torch_streams
from ipcmem.interop import cupy as interop_cupy
from ipcmem.interop import torch as interop_torch
from ipcmem.interop.strided import packed_strides

cnp.import_array()

# The Python halves, which import this module and so cannot be imported by it.
cdef type buffer_type = None
cdef object find_session = None, pools = None, copying = None, arrays = None, placing = None, tensors = None

# The daemons that this process has reached, by identity.
sessions = {}

RESTARTS_OFFSET = sizeof(Tables) - sizeof(uint64_t)  # in the ledger's file


def install(*python_halves):
    global buffer_type, find_session, pools, copying, arrays, placing, tensors
    buffer_type, find_session, pools, copying, arrays, placing, tensors = python_halves


include "deadlines.pxi"
include "limits.pxi"
include "threads.pxi"
include "fences/contexts.pxi"
include "fences/captures.pxi"
include "fences/streams.pxi"
include "fences/idle.pxi"
include "fences/fences.pxi"
include "session/faults.pxi"
include "session/mapping.pxi"
include "session/session.pxi"
include "session/fork.pxi"
include "memory/addresses.pxi"
include "memory/reference.pxi"
include "memory/buffer.pxi"
include "memory/tensors.pxi"
include "memory/ticket.pxi"
include "memory/pool.pxi"
include "memory/host_copies.pxi"
include "memory/launches.pxi"
include "memory/copying.pxi"
include "objects/builtin.pxi"
include "objects/part.pxi"
include "objects/pieces.pxi"
include "objects/parcel.pxi"
include "objects/table.pxi"
include "objects/owning.pxi"
include "objects/contents.pxi"
include "objects/message.pxi"
include "objects/store.pxi"
include "channels/waiting.pxi"
include "channels/channel.pxi"
include "channels/blame.pxi"
include "channels/delivery.pxi"
include "channels/reader.pxi"
include "channels/queue.pxi"
include "channels/topic.pxi"
include "channels/chain.pxi"
include "channels/watch.pxi"
