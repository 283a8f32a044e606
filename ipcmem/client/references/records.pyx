"""One process's records in one daemon's ledger, and the ring of the references that own them."""

from libc.stdlib cimport free, realloc
from posix.mman cimport munmap
from posix.unistd cimport write
from ipcmem.ledger.layout cimport BLOCK_MASK, ERASED, PAGES, PAGE_RECORDS, generation_of, is_live, kind_of, load
from ipcmem.ledger.mapping cimport map_sparse

from ipcmem.errors import DaemonUnavailable


cdef uint32_t* grown(uint32_t* records, size_t count) except NULL:
    records = <uint32_t*>realloc(records, max(count, <size_t>1) * sizeof(uint32_t))
    if not records:
        raise MemoryError
    return records


cdef class Records:
    def __cinit__(self):
        self.refs.before = self.refs.after = &self.refs
        self.owner, self.doorbell = incarnation, -1

    def __init__(self, int ledger_fd, bytes identity, bytes path):
        if len(identity) != 16 or self.t:
            raise ValueError("a session is set up once, with an identity of 16 bytes")
        self.t = <Tables*>map_sparse(ledger_fd, sizeof(Tables))
        self.identity, self.path = identity, path

    def __dealloc__(self):
        free(self.spare)
        free(self.tickets)
        if self.t:
            munmap(self.t, sizeof(Tables))

    cpdef more_pages(self):
        """Asks the daemon for some, and calls `add_pages`."""
        raise NotImplementedError

    cpdef int check_alive(self) except -1:
        if self.dead:
            stopped = f"the daemon at ipc://{self.path.decode(errors='replace')} has stopped"
            raise DaemonUnavailable(self.failure or stopped)
        if self.owner != incarnation:
            raise DaemonUnavailable("this process was forked, and has not become a client of its own")
        return 0

    cdef void rouse(self) noexcept:
        cdef uint64_t one = 1
        if self.dozing:
            self.dozing = write(self.doorbell, &one, sizeof(one)) < 0

    cpdef bint is_live(self, uint32_t block, uint64_t generation) noexcept:
        cdef uint64_t word = load(&self.t.blocks[block & BLOCK_MASK].word)
        return is_live(word) and generation_of(word) == generation

    cpdef add_pages(self, pages):
        cdef uint32_t page, record, first
        cdef size_t count = self.record_count + len(pages) * PAGE_RECORDS
        self.spare = grown(self.spare, count)
        self.tickets = grown(self.tickets, count)
        self.record_count = count
        for page in pages:
            first = page % PAGES * PAGE_RECORDS
            for record in reversed(range(first, first + PAGE_RECORDS)):
                if kind_of(load(&self.t.records[record])) == ERASED:
                    self.return_record(record)

    cdef void recover_tickets(self) noexcept:
        cdef size_t i, kept = 0
        for i in range(self.ticket_count):
            if kind_of(load(&self.t.records[self.tickets[i]])) == ERASED:
                self.return_record(self.tickets[i])
            else:
                self.tickets[kept] = self.tickets[i]
                kept += 1
        self.ticket_count = kept
