"""A client's side of the ledger.

Each operation is one native call. Whatever can run Python code, and so raise KeyboardInterrupt or let
another thread in, happens before its first shared write; its result is an object whose C destructor gives the
reference back. The GIL guards the private state, so nothing here takes a lock.
"""

cimport cython
cimport numpy as cnp
from cpython.buffer cimport PyObject_GetBuffer
from cpython.bytearray cimport PyByteArray_FromStringAndSize
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cpython.exc cimport PyErr_CheckSignals
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.ref cimport Py_INCREF, Py_XDECREF, PyObject
from libc.stdint cimport uintptr_t
from libc.stdlib cimport free, malloc, realloc
from libc.string cimport memcmp, memcpy, memset
from posix.mman cimport munmap
from posix.time cimport nanosleep, timespec
from posix.unistd cimport write

from ipcmem.ledger.layout cimport *
from ipcmem.ledger.mapping cimport map_sparse
from ipcmem.ledger.queue_steps cimport *
from ipcmem.ledger.steps cimport *

import copy
import operator
import sys

from ipcmem.errors import CudaUnavailable, DaemonUnavailable, IncompleteBuffer, ShutDown, StaleBuffer

cnp.import_array()

# What this module needs from the Python above it; see `install`.
cdef type buffer_type = None
cdef object resolve_dtype = None
cdef object find_daemon = None

# The daemons that this process has reached, by identity.
holders = {}


def install(type buffer_class, dtype_resolver, daemon_finder):
    global buffer_type, resolve_dtype, find_daemon
    buffer_type, resolve_dtype, find_daemon = buffer_class, dtype_resolver, daemon_finder


include "contexts.pxi"
include "fences.pxi"
include "holder.pxi"
include "hold.pxi"
include "fork.pxi"
include "view.pxi"
include "tickets.pxi"
include "allocator.pxi"
include "parcel.pxi"
include "message.pxi"
include "channel.pxi"
include "topic.pxi"
