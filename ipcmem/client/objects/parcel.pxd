cimport cython
from libc.stdint cimport uint64_t
from ipcmem.client.memory.base_pool cimport BasePool
from ipcmem.client.memory.tickets cimport Tickets
from ipcmem.client.objects.parts cimport Part, Piece
from ipcmem.client.objects.payload cimport Payload
from ipcmem.client.references.base_session cimport BaseSession
from ipcmem.client.references.reference cimport Reference

@cython.final
cdef class Parcel:
    cdef BaseSession session
    cdef object mover, dialect
    cdef readonly object order  # None for every stream, or until it is chosen
    cdef bint is_named  # the order is the caller's
    cdef bint is_wide  # what it copies rules out any other order
    cdef bint awaits_download  # into a host array that it copies, perhaps
    cdef readonly list references
    cdef dict places  # of the references
    cdef list parts  # rows of the table, and `Part`s until they have their place
    cdef readonly list pieces  # from `plan` until `place` has copied them
    cdef list to_copy, pooled_tensors, riders
    cdef dict seen  # by id: the object, so that its id stays its own, and its index
    cdef list body  # in chunks; none if the object is itself the only part
    cdef Payload sizes
    cdef bytes table
    cdef bint together  # as planned
    cdef bint snapshot
    cdef object writable, given
    cdef Tickets tickets  # for what belongs to another daemon
    cdef readonly bint has_values  # in blocks, once it is sealed
    cdef readonly bint copying  # the GPU may still be at work on a copy

    cdef bint add_flat(self, dict items) except -1
    cdef add(self, obj, int kind)
    cdef add_part(self, obj, int kind)
    cdef add_moved(self, tensor)
    cdef add_reference(self, obj, int kind)
    cdef admit(self, Part part)
    cdef Py_ssize_t place_of(self, Reference reference) except -1
    cdef bint has_copies(self) noexcept
    cpdef bint plan(self, BasePool chosen, bint together=*, bint stay=*, uint64_t room=*) except -1
    cdef choose_order(self)
    cdef BasePool destination(self, Piece piece, BasePool chosen)
    cpdef place(self, double until)
    cdef size_t seal(self) except 0
    cdef tuple row_of(self, Part part)
    cdef int write_payload(self, char* target) except -1
    cdef int write_data(self, char* target) except -1

cpdef list fences_in(Reference reference)
cpdef Reference write_message(BasePool pool, Parcel parcel, timeout, bint ask=*, size_t spare=*)
