# A forked child holds what it inherits, even if the parent drops it at once. Its records are written inside
# fork() itself, after the last Python code has run, so that no thread can slip in a reference that has none.

cdef extern from "<pthread.h>" nogil:
    ctypedef unsigned long pthread_t
    pthread_t pthread_self()
    int pthread_atfork(void (*)() noexcept nogil, void (*)() noexcept nogil, void (*)() noexcept nogil)

cdef struct Bequest:
    Bequest* next
    pthread_t thread
    Tables* t
    Ref* refs
    uint32_t* pages
    size_t record_count

cdef extern from *:
    """
    static _Thread_local int forking;
    static _Thread_local unsigned long long this_fork;
    """
    int forking
    uint64_t this_fork

cdef Bequest* bequests = NULL
cdef uint64_t forks = 0


# A bequest exists only while its thread is in os.fork(), which holds the GIL here. The list is not even read
# by a thread that forks from C without it.
cdef void write_bequests() noexcept nogil:
    cdef Bequest* bequest
    cdef Ref* ref
    cdef size_t used
    global this_fork
    this_fork = fetch_add(&forks, 1) + 1
    if not forking:
        return
    bequest = bequests
    while bequest:
        ref, used = bequest.refs.after, 0
        while bequest.thread == pthread_self() and ref != bequest.refs:
            if not ref.needs_cuda and used < bequest.record_count:
                ref.heir = this_fork
                ref.heir_record = bequest.pages[used // PAGE_RECORDS] * PAGE_RECORDS + used % PAGE_RECORDS
                acquire(bequest.t, ref.heir_record, HELD, ref.block, ref.generation)
                used += 1
            ref = ref.after
        bequest = bequest.next


cdef void become_child() noexcept nogil:
    global incarnation
    incarnation = this_fork


pthread_atfork(write_bequests, NULL, become_child)


@cython.final
@cython.no_gc
cdef class Heir:
    """The records of a child that this thread is about to fork."""

    cdef Bequest bequest
    cdef Session session
    cdef list pages
    cdef dict fences

    def __cinit__(self, Session session, list pages):
        global bequests, forking
        cdef Reference reference
        self.pages, self.fences = pages, {}
        self.bequest.pages = <uint32_t*>malloc((len(pages) + 1) * sizeof(uint32_t))
        if not self.bequest.pages:
            raise MemoryError
        for i, page in enumerate(pages):
            self.bequest.pages[i] = page % PAGES
        # To the child, a fork is a send.
        for reference in references_of(session) if session.fencers else ():
            fencer = reference.fencer()
            if fencer is not None and not reference.ref.needs_cuda and fencer not in self.fences:
                self.fences[fencer] = fencer.fence_to_send()
        self.session = session
        self.bequest.t, self.bequest.refs = session.t, &session.refs
        self.bequest.thread, self.bequest.record_count = pthread_self(), len(pages) * PAGE_RECORDS
        self.bequest.next, bequests = bequests, &self.bequest
        forking = True

    def __dealloc__(self):
        global forking
        cdef Bequest** link = &bequests
        while link[0] and link[0] != &self.bequest:
            link = &link[0].next
        if link[0]:
            link[0] = self.bequest.next
        free(self.bequest.pages)
        forking = False

    def inherit(self, error):
        """In the child: takes over the records. A reference that got none raises `error` from now on."""
        cdef Reference reference
        cdef list references = references_of(self.session)  # none may end before the new lists are in place
        for reference in references:
            fence = self.fences.get(reference.fencer())
            if fence is not None:
                reference.add_fences((fence,))
            reference.ref.record, reference.ref.owner = reference.ref.heir_record, incarnation
            if reference.ref.heir != incarnation:
                let_go(reference, error)
            reference.narrow, reference.mapped_by_user, reference.filled = None, False, 0
        start_afresh(self.session)
        self.session.add_pages(self.pages)


def disinherit(Session session, error, bint keep_host_bytes):
    """In a child that got no records: leaves the parent's alone."""
    cdef Reference reference
    for reference in references_of(session):
        let_go(reference, None if keep_host_bytes and not reference.ref.needs_cuda else error)
    start_afresh(session)


cdef let_go(Reference reference, error):
    reference.session.unlink(&reference.ref)
    reference.forget_addresses()
    if error is not None:
        reference.error, reference.complete, reference.writable, reference.protected = error, False, None, None


cdef start_afresh(Session session):
    session.spare_count = session.ticket_count = session.record_count = session.draining = 0
    session.owner = incarnation
    never_destroyed.extend(session.fencers)  # each may be the last to hold a user's stream
    session.fencer, session.fencers, session.claims, session.copiers = None, [], [], {}
    for key, mapping in list(session.mappings.items()):
        mapping.landing = 0
        mapping.device_address, mapping.pinnable = 0, mapping.pinnable and not cuda_lost
        if mapping.needs_cuda:
            never_destroyed.append(session.mappings.pop(key))

# Their destructors would call into a driver that this process must not use.
cdef list never_destroyed = []


cdef list references_of(Session session):
    cdef list references = []
    cdef Ref* ref = session.refs.after
    while ref != &session.refs:
        references.append(<object>ref.reference)
        ref = ref.after
    return references


def enter_child(bint cuda_began):
    global cuda_lost, declared_captures, bequests
    cuda_lost, declared_captures, bequests = cuda_lost or cuda_began, 0, NULL
