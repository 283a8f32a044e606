"""A forked child holds what it inherits, even if the parent drops it at once.

Its records are written inside fork() itself, after the last Python code has run, so that no thread can slip in a
reference that has none.
"""

cimport cython
from cpython.object cimport PyObject
from libc.stdint cimport uint32_t, uint64_t
from libc.stdlib cimport free, malloc
from ipcmem.client.gpu.contexts cimport declare_capture, declared_captures
from ipcmem.client.gpu.streams cimport is_idle
from ipcmem.client.references.base_session cimport BaseSession, sessions_by_identity
from ipcmem.client.references.mapping cimport Mapping
from ipcmem.client.references.records cimport Ref
from ipcmem.client.references.reference cimport Reference
from ipcmem.ledger.layout cimport HELD, PAGES, PAGE_RECORDS, Tables
from ipcmem.ledger.steps cimport acquire
from ipcmem.system.clib cimport pthread_atfork, pthread_self, pthread_t
from ipcmem.system.forking cimport cuda_lost, incarnation, number_fork

from ipcmem.errors import CudaUnavailable, StaleBuffer
from ipcmem.system.driver import USE_SPAWN

cdef struct Bequest:
    Bequest* next
    PyObject* heir
    pthread_t thread
    Tables* t
    Ref* refs
    uint32_t* pages
    size_t record_count
    uint64_t fork  # that it was written for; it serves only one
    bint complete

cdef extern from *:
    """
    static _Thread_local int forking;
    """
    int forking

cdef Bequest* bequests = NULL


# A bequest exists only while its thread is in os.fork(), which holds the GIL here. The list is not even read
# by a thread that forks from C without it.
cdef void write_bequests() noexcept nogil:
    cdef Bequest* bequest
    global forking
    cdef uint64_t this_fork = number_fork()
    if not forking:
        return
    forking = False
    bequest = bequests
    while bequest:
        if bequest.thread == pthread_self() and not bequest.fork:
            write_bequest(bequest, this_fork)
        bequest = bequest.next


cdef void write_bequest(Bequest* bequest, uint64_t this_fork) noexcept nogil:
    cdef Ref* ref = bequest.refs.after
    cdef size_t used = 0
    bequest.fork = this_fork
    while ref != bequest.refs:
        if not ref.needs_cuda:
            if used == bequest.record_count:
                return
            ref.heir = this_fork
            ref.heir_record = bequest.pages[used // PAGE_RECORDS] * PAGE_RECORDS + used % PAGE_RECORDS
            acquire(bequest.t, ref.heir_record, HELD, ref.block, ref.generation)
            used += 1
        ref = ref.after
    bequest.complete = True


pthread_atfork(write_bequests, NULL, NULL)


@cython.final
@cython.no_gc
cdef class Heir:
    """The records of a child that this thread is about to fork."""

    cdef Bequest bequest
    cdef readonly BaseSession session
    cdef object link
    cdef list pages
    cdef dict fences

    def __cinit__(self, BaseSession session, link):
        global bequests, forking
        cdef Reference reference
        cdef list pages = link.welcome.pages
        self.link, self.pages, self.fences = link, pages, {}
        self.bequest.pages = <uint32_t*>malloc((len(pages) + 1) * sizeof(uint32_t))
        if not self.bequest.pages:
            raise MemoryError
        for i, page in enumerate(pages):
            self.bequest.pages[i] = page % PAGES
        # To the child, a fork is a send.
        by_fencer = {}
        for reference in references_of(session) if session.fencers else ():
            if reference.fencer() is not None and not reference.ref.needs_cuda:
                by_fencer.setdefault(reference.fencer(), []).append(reference)
        self.fences = {fencer: session.fences.cover(references) for fencer, references in by_fencer.items()}
        if self.fences and is_idle():  # this process may end before its thread has looked
            session.watcher.poll()
        self.session, self.bequest.heir = session, <PyObject*>self
        self.bequest.t, self.bequest.refs = session.t, &session.refs
        self.bequest.thread, self.bequest.record_count = pthread_self(), len(pages) * PAGE_RECORDS
        self.bequest.next, bequests = bequests, &self.bequest
        forking = True

    def __dealloc__(self):
        cdef Bequest** link = &bequests
        while link[0] and link[0] != &self.bequest:
            link = &link[0].next
        if link[0]:
            link[0] = self.bequest.next
        free(self.bequest.pages)

    # A reference that got no record raises `error` from now on.
    cdef inherit(self, error):
        cdef Reference reference
        cdef list references = references_of(self.session)  # none may end before the new lists are in place
        for reference in references:
            if fences := self.fences.get(reference.fencer()):
                reference.add_fences(fences)
            reference.ref.record, reference.ref.owner = reference.ref.heir_record, incarnation
            if reference.ref.heir != incarnation:
                let_go(reference, error)
            reference.narrow, reference.mapped_by_user, reference.filler = None, False, None
        start_afresh(self.session)
        self.session.add_pages(self.pages)
        self.session.link = self.link


# In a child that got no records: leaves the parent's alone. With no daemon, nothing is allocated any more, so the
# host's bytes stay as they are.
cdef disinherit(BaseSession session, error):
    cdef Reference reference
    for reference in references_of(session):
        let_go(reference, None if session.orphaned and not reference.ref.needs_cuda else error)
    start_afresh(session)


# A view is a bare address, and its block may soon be another buffer's. Using it had better crash than show that.
cdef bar_views(Reference reference):
    cdef Mapping mapping
    for i, mapping in enumerate((reference.writable, reference.protected, reference.overlay)):
        if mapping is not None and (i == 2 or reference.spans[<int>i].reference != NULL):
            mapping.bar()


cdef let_go(Reference reference, error):
    if error is not None:
        bar_views(reference)
    reference.session.unlink_ref(&reference.ref)
    reference.forget_addresses()
    if error is not None:
        reference.error, reference.complete, reference.writable, reference.protected = error, False, None, None


cdef start_afresh(BaseSession session):
    session.spare_count = session.ticket_count = session.record_count = session.draining = 0
    session.owner = incarnation
    never_destroyed.extend(session.fencers)  # each may be the last to hold a user's stream
    session.fencer = session.watcher = None
    session.fencers, session.claims, session.copiers, session.waits = [], [], {}, {}
    for key, mapping in list(session.mappings.items()):
        mapping.landing = mapping.registered = 0
        mapping.device_address, mapping.pinnable = 0, mapping.pinnable and not cuda_lost
        if mapping.needs_cuda:
            never_destroyed.append(session.mappings.pop(key))

# Their destructors would call into a driver that this process must not use.
cdef list never_destroyed = []


cdef list references_of(BaseSession session):
    cdef list references = []
    cdef Ref* ref = session.refs.after
    while ref != &session.refs:
        references.append(<object>ref.reference)
        ref = ref.after
    return references


cdef list inherited = []
UNATTACHED = "this process was forked, and could not become a client of its own"


def inherited_sessions():
    """Those that the last fork brought, whether or not they are of use."""
    return inherited


def enter_child():
    """Runs no Python code, so nothing can interrupt it. Each session is dead until `attach` revives it."""
    global bequests, inherited
    cdef BaseSession session
    cdef dict heirs = {}
    declare_capture(-declared_captures)
    while bequests:
        if bequests.fork == incarnation and bequests.complete:
            heirs[(<Heir>bequests.heir).session] = <Heir>bequests.heir
        bequests = bequests.next
    lost = StaleBuffer("this buffer or dataset could not be handed to the forked child: the parent's log says why")
    error = CudaUnavailable(USE_SPAWN) if cuda_lost else lost
    inherited = list(sessions_by_identity.values())
    for session in inherited:
        session.dead, session.dozing = True, False
        session.parents.append((session.link, session.doorbell))
        session.doorbell = -1
        if not session.orphaned:
            session.failure = UNATTACHED
        if session in heirs:
            (<Heir>heirs[session]).inherit(error)
        else:
            disinherit(session, error)
            del sessions_by_identity[session.identity]
