from ipcmem.client.references.base_session cimport BaseSession

cpdef bint copy_into_pool(BaseSession session, list copies, order=*) except -1
