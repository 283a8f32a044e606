from ipcmem.client.memory.base_pool cimport BasePool
from ipcmem.client.objects.contents cimport Contents
from ipcmem.client.objects.parcel cimport Parcel
from ipcmem.client.references.reference cimport Reference

cpdef Reference write_message(BasePool pool, Parcel parcel, timeout, bint ask=*)
cdef void stamp(Reference message) noexcept
cdef void note_sent(Reference message) noexcept
cpdef Contents read_message(Reference reference)
