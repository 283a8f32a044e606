# cython: binding=True
"""One element of a dataset as bytes, and back as a private copy.

An element without arrays is a pickle. Any other is a zero byte, the number of its buffers and their sizes as words, the
buffers, and then the pickle. Stored datasets have this form, so any change needs a new `protocol.FORMAT`.
"""

cimport cython
cimport numpy as cnp
from cpython.buffer cimport PyBUF_READ
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cpython.memoryview cimport PyMemoryView_FromMemory, PyMemoryView_GET_BUFFER
from libc.stdint cimport uint8_t, uintptr_t
from libc.string cimport memcpy
from ipcmem.client.gpu.contexts cimport is_page_locked
from ipcmem.client.memory.base_buffer cimport look_up_dtype
from ipcmem.client.memory.copies cimport copy_bytes
from ipcmem.client.objects.contents cimport with_flags
from ipcmem.client.objects.parts cimport Part, is_special, kind_of_type, numpy_part, torch_part
from ipcmem.client.objects.payload cimport BUFFER, NUMPY, PICKLE_MARK, REFERENCE, SPECIAL, TORCH

import numpy
import pickle
from functools import partial
from pickle import PickleBuffer, Pickler
from types import SimpleNamespace
from ipcmem.client.fences.fences import synchronize
from ipcmem.client.objects import arrays
from ipcmem.errors import StaleBuffer
from ipcmem.interop import foreign, torch as interop_torch

cnp.import_array()

cdef enum:
    # A pickle begins with its protocol, and then with the size of a frame, which only a reader of files needs.
    PROTOCOL_BYTES = 2
    FRAME_MARK = 0x95
    FRAME_BYTES = 9
    QUICKER_COPIED = 448  # than viewed
    MOST_REMEMBERED = 1024  # of a pickle's bytes; clearing a pickler's memo takes as long as it has ever been

cdef object dump = Pickler.dump, clear_memo = Pickler.clear_memo, loads = pickle.loads

ON_GPU = "it holds a GPU array, and elements are host objects: copy it to the host first"
IN_DAEMON = (
    "it holds a Buffer or another of ipcmem's objects, which a private copy could not keep alive: "
    "for a Buffer's bytes, use buffer.copy_to_host()"
)


def load_array(memory, int kind, dtype, shape, strides=None):
    array = cnp.ndarray(shape, look_up_dtype(dtype)[0], memory, 0, strides)
    return array if kind == NUMPY else with_flags(interop_torch.from_numpy(array), kind)


# Only its own elements, though it may view a whole dataset's. They keep the order that they have in memory.
cdef reduce_array(Part part, session, list buffers):
    cdef cnp.npy_intp size = part.nbytes
    cdef uintptr_t address = part.address
    cdef tuple layout = (part.kind | part.flags, part.wire_dtype, part.shape)
    if part.device >= 0:
        raise TypeError(ON_GPU)
    if part.kind == TORCH and size:
        part.require_elements()
    if size and is_page_locked(address):  # a download may be filling it
        synchronize() if session is None else session.fences.order_for([], [part.owner]).finish()
    owner = part.owner
    if part.strides is not None:
        owner = part.elements().copy("C" if 0 in part.strides else "K")
        address, layout = <uintptr_t>cnp.PyArray_DATA(owner), layout + (owner.strides,)
    flat = cnp.PyArray_SimpleNewFromData(1, &size, cnp.NPY_UINT8, <void*>address)
    cnp.set_array_base(flat, owner)
    buffers.append(PickleBuffer(flat))
    return load_array, (buffers[-1],) + layout


def _is_in_band(list buffers, buffer):
    """Another object's buffer is, and so loads as it does from any pickle."""
    return not buffers or buffer is not buffers[-1]


class _Pickler(Pickler):
    __slots__ = ("session", "buffers", "host_types")

    def reducer_override(self, obj):
        cdef type cls = type(obj)
        cdef int kind = kind_of_type(cls)
        cdef Part part = numpy_part(obj) if kind == NUMPY else torch_part(obj) if kind == TORCH else None
        if part is not None:
            return reduce_array(part, self.session, self.buffers)
        if kind == BUFFER or kind == REFERENCE or (kind == SPECIAL and hasattr(cls, "__reduce_in_parcel__")):
            raise TypeError(IN_DAEMON)
        if is_special(obj, kind):
            return arrays.reduce_special(obj, False)
        if cls not in <set>self.host_types:
            if not foreign.can_be_on_gpu(cls):
                (<set>self.host_types).add(cls)
            elif foreign.is_on_gpu(obj):
                raise TypeError(ON_GPU)
        return NotImplemented


@cython.final
cdef class Encoder:
    """Holds one element at a time, from `take` to `let_go`. Meanwhile `size` is what `write` needs."""

    def __cinit__(self, session):
        self.body, self.buffers = [], []
        file = SimpleNamespace(write=self.body.append)
        self.pickler = _Pickler(file, 5, buffer_callback=partial(_is_in_band, self.buffers))
        self.pickler.session, self.pickler.buffers, self.pickler.host_types = session, self.buffers, set()

    cdef int take(self, element, Py_ssize_t index) except -1:
        cdef Py_ssize_t i
        try:
            dump(self.pickler, element)
        except MemoryError:
            raise
        except Exception as error:
            raise TypeError(f"element {index} cannot be pickled: {error}") from error
        self.body_size = 0
        for i in range(len(self.body)):
            if type(self.body[i]) is not bytes:
                self.body[i] = memoryview(self.body[i]).tobytes("A")
            self.body_size += len(<bytes>self.body[i])
        self.body_size -= frame_bytes(self.body[0])
        self.size = self.body_size + (1 + 8 if self.buffers else 0)
        for i in range(len(self.buffers)):
            self.buffers[i] = self.buffers[i].raw()
            self.size += 8 + PyMemoryView_GET_BUFFER(self.buffers[i]).len
        return 0

    cdef int write(self, char* target) except -1:
        cdef uint64_t size, count = len(self.buffers)
        cdef char* sizes = target + 1 + 8
        if count:
            target[0] = 0
            memcpy(target + 1, &count, 8)
            target = sizes + 8 * count
        for buffer in self.buffers:
            size = PyMemoryView_GET_BUFFER(buffer).len
            memcpy(sizes, &size, 8)
            copy_bytes(target, PyMemoryView_GET_BUFFER(buffer).buf, size)
            sizes, target = sizes + 8, target + size
        return self.write_body(target)

    cdef int write_body(self, char* target) except -1:
        cdef bytes chunk = self.body[0]
        cdef size_t skipped = PROTOCOL_BYTES + frame_bytes(chunk)
        memcpy(target, <char*>chunk, PROTOCOL_BYTES)
        target += PROTOCOL_BYTES
        for chunk in self.body:
            copy_bytes(target, <char*>chunk + skipped, len(chunk) - skipped)
            target, skipped = target + len(chunk) - skipped, 0
        return 0

    # As a reader would get it.
    cdef copy_of_element(self):
        cdef bytes body = PyBytes_FromStringAndSize(NULL, self.body_size)
        self.write_body(PyBytes_AS_STRING(body))
        return loads(body, buffers=[numpy.array(buffer) for buffer in self.buffers])

    cdef int let_go(self) except -1:
        if self.body_size > MOST_REMEMBERED:
            self.pickler.memo = {}
        else:
            clear_memo(self.pickler)
        del self.body[:], self.buffers[:]
        return 0


cdef inline size_t frame_bytes(bytes start) noexcept:
    cdef bint has_frame = len(start) >= PROTOCOL_BYTES + FRAME_BYTES and <uint8_t>start[PROTOCOL_BYTES] == FRAME_MARK
    return FRAME_BYTES * has_frame


# Private copies of an element's buffers, and where its pickle begins. None if the sizes make no sense.
cdef list copy_buffers(const char* data, uint64_t size, uint64_t* start):
    cdef uint64_t i, nbytes, count
    cdef cnp.npy_intp extent
    cdef list buffers = []
    start[0] = 0
    if size and <uint8_t>data[0] == PICKLE_MARK:
        return buffers
    if size < 1 + 8:
        return None
    memcpy(&count, data + 1, 8)
    if count > (size - 1 - 8) // 8:
        return None
    start[0] = 1 + 8 + 8 * count
    for i in range(count):
        memcpy(&nbytes, data + 1 + 8 + 8 * i, 8)
        if nbytes > size - start[0]:
            return None
        extent = nbytes
        buffers.append(cnp.PyArray_EMPTY(1, &extent, cnp.NPY_UINT8, False))
        copy_bytes(cnp.PyArray_DATA(buffers[i]), data + start[0], nbytes)
        start[0] += nbytes
    return buffers


# For bytes that may vanish meanwhile, and must then not be unpickled.
cdef tuple copy_out(const char* data, uint64_t size):
    cdef uint64_t start
    cdef list buffers = copy_buffers(data, size, &start)
    return None if buffers is None else data[start:size], buffers


cdef load_copy(tuple parts):
    body, buffers = parts
    if buffers is None:
        raise StaleBuffer("this element has been overwritten")
    return loads(body, buffers=buffers) if buffers else loads(body)


cdef load_in_place(const char* data, uint64_t size):
    cdef uint64_t start
    if 0 < size <= QUICKER_COPIED and <uint8_t>data[0] == PICKLE_MARK:
        return loads(data[:size])
    cdef list buffers = copy_buffers(data, size, &start)
    return load_copy((PyMemoryView_FromMemory(<char*>data + start, size - start, PyBUF_READ), buffers))
