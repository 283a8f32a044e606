# A forked child holds what it inherits, even if the parent drops it at once. Its records are written inside
# fork() itself, after the last Python code has run, so that no thread can slip in a reference that has none.

cdef extern from "<pthread.h>" nogil:
    pthread_t pthread_self()
    int pthread_atfork(void (*)() noexcept nogil, void (*)() noexcept nogil, void (*)() noexcept nogil)

cdef extern from "<unistd.h>":
    int getpagesize()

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
    global this_fork, forking
    this_fork = fetch_add(&forks, 1) + 1
    if not forking:
        return
    forking = False
    bequest = bequests
    while bequest:
        if bequest.thread == pthread_self() and not bequest.fork:
            write_bequest(bequest)
        bequest = bequest.next


cdef void write_bequest(Bequest* bequest) noexcept nogil:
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


cdef void become_child() noexcept nogil:
    global incarnation
    incarnation = this_fork


pthread_atfork(write_bequests, NULL, become_child)


def last_fork():
    """The number of this thread's latest fork."""
    return this_fork


@cython.final
@cython.no_gc
cdef class Heir:
    """The records of a child that this thread is about to fork."""

    cdef Bequest bequest
    cdef readonly Session session
    cdef object link
    cdef list pages
    cdef dict fences

    def __cinit__(self, Session session, link):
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
        setattr(self.session, "link", self.link)


# In a child that got no records: leaves the parent's alone. With no daemon, nothing is allocated any more, so the
# host's bytes stay as they are.
cdef disinherit(Session session, error):
    cdef Reference reference
    for reference in references_of(session):
        let_go(reference, None if session.orphaned and not reference.ref.needs_cuda else error)
    start_afresh(session)


# A view is a bare address, and its block may soon be another buffer's. Using it had better crash than show that.
cdef bar_views(Reference reference):
    cdef Mapping mapping
    for i, mapping in enumerate((reference.writable, reference.protected)):
        if reference.spans[<int>i].reference:
            bar(mapping)
    bar(reference.overlay)


cdef bar(Mapping mapping):
    cdef uintptr_t start
    if mapping is not None and mapping.device < 0 and not mapping.barred:
        start, mapping.barred = mapping.address // getpagesize() * getpagesize(), True
        mprotect(<void*>start, mapping.address + mapping.size - start, PROT_NONE)
        mapping.forbidden = forbid(mapping.forbidden, mapping.address, mapping.size, LOST_IN_FORK)


cdef let_go(Reference reference, error):
    if error is not None:
        bar_views(reference)
    reference.session.unlink(&reference.ref)
    reference.forget_addresses()
    if error is not None:
        reference.error, reference.complete, reference.writable, reference.protected = error, False, None, None


cdef start_afresh(Session session):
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


cdef list references_of(Session session):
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
    global cuda_lost, declared_captures, bequests, inherited
    cdef Session session
    cdef dict heirs = {}
    cuda_lost, declared_captures = cuda_lost or gpu_forking.cuda_lost, 0
    while bequests:
        if bequests.fork == incarnation and bequests.complete:
            heirs[(<Heir>bequests.heir).session] = <Heir>bequests.heir
        bequests = bequests.next
    lost = StaleBuffer("this buffer could not be handed to the forked child: send it through a queue")
    error = CudaUnavailable(USE_SPAWN) if cuda_lost else lost
    inherited = list(sessions.values())
    for session in inherited:
        session.dead, session.dozing = True, False
        session.parents.append((getattr(session, "link"), session.doorbell))
        session.doorbell = -1
        if not session.orphaned:
            session.failure = UNATTACHED
        if session in heirs:
            (<Heir>heirs[session]).inherit(error)
        else:
            disinherit(session, error)
            del sessions[session.identity]
