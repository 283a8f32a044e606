"""A segment in this process's address space, and what is said when an access that we have forbidden ends the process.

After that line the process goes on as it would have without us.
"""

cimport cython
from libc.signal cimport SIGSEGV
from libc.stdlib cimport calloc
from libc.string cimport strlen
from posix.mman cimport PROT_NONE, mprotect
from posix.signal cimport SA_SIGINFO, sigaction, sigaction_t, siginfo_t
from posix.unistd cimport write
from ipcmem.system.clib cimport getpagesize, private_add, private_cas, sched_yield

cdef extern from *:
    """
    #include <signal.h>
    #include <ucontext.h>
    #if defined(__x86_64__)
    #define last_fault(context) ((ucontext_t *)(context))->uc_mcontext.gregs[REG_CR2]
    #elif defined(__aarch64__)
    #define last_fault(context) ((ucontext_t *)(context))->uc_mcontext.fault_address
    #else
    #define last_fault(context) 0
    #endif
    #define is_function(action) ((action).sa_handler != SIG_DFL && (action).sa_handler != SIG_IGN)
    #define call_handler(action, number, info, context) \\
        ((action).sa_flags & SA_SIGINFO ? (action).sa_sigaction(number, info, context) : (action).sa_handler(number))
    """
    void call_handler(sigaction_t, int, siginfo_t*, void*) nogil
    uintptr_t last_fault(void*) nogil
    bint is_function(sigaction_t) nogil
    int raise_signal "raise"(int) nogil
    enum: SEGV_ACCERR, SI_TKILL, SA_ONSTACK

cdef const char* READ_ONLY_WRITE = (
    b"ipcmem: this process wrote to read-only shared memory, as an in-place operation or an optimizer does to a tensor "
    b"from the store, a topic or load_module. Write to a clone() or a copy.deepcopy(), or ask for writable=True.\n"
)
cdef const char* LOST_IN_FORK = (
    b"ipcmem: this process used a view of a buffer that could not be handed over as it was forked. "
    b"Send the buffer through a queue.\n"
)
cdef const char* ASLEEP = (
    b"ipcmem: this process used a view of the weights of a Mirror that is asleep. Call its wake() first.\n"
)

cdef enum:
    SILENT
    SPEAKING
    SPOKEN

cdef Forbidden* forbidden = NULL
cdef uint64_t speech = SILENT
cdef sigaction_t former_action
cdef bint has_handled_faults = False


# Other threads may fault at the same time, and must not end the process before the line is out.
cdef void explain_fault(uintptr_t address) noexcept nogil:
    cdef Forbidden* place = forbidden
    while place and address - place.start >= place.size:
        place = place.next
    if place and private_cas(&speech, SILENT, SPEAKING):
        _ = write(2, place.why, strlen(place.why))
        private_cas(&speech, SPEAKING, SPOKEN)
    while place and private_add(&speech, 0) == SPEAKING:
        sched_yield()


# A handler that came after ours, as faulthandler does, sends the signal again, and only the context has the address
# then.
cdef void handle_fault(int number, siginfo_t* info, void* context) noexcept nogil:
    if info.si_code == SEGV_ACCERR or info.si_code == SI_TKILL:
        explain_fault(<uintptr_t>info.si_addr if info.si_code == SEGV_ACCERR else last_fault(context))
    if not is_function(former_action):
        sigaction(number, &former_action, NULL)
        if info.si_code <= 0:  # it was sent, and so does not come again by itself
            raise_signal(number)
    else:
        call_handler(former_action, number, info, context)


# Only once ahead of another handler, which may have come after ours and so call it in turn.
cdef void handle_faults() noexcept:
    global former_action, has_handled_faults
    cdef sigaction_t action
    sigaction(SIGSEGV, NULL, &action)
    if not has_handled_faults or not is_function(action):
        former_action, has_handled_faults = action, True
        action.sa_flags |= SA_SIGINFO if is_function(action) else SA_SIGINFO | SA_ONSTACK
        action.sa_sigaction = handle_fault
        sigaction(SIGSEGV, &action, NULL)


# With NULL for `place` it finds one. Returns that, or NULL if there is no memory for it.
cdef Forbidden* forbid(Forbidden* place, uintptr_t start, size_t size, const char* why) noexcept:
    global forbidden
    if not place:
        place = forbidden
        while place and place.size:
            place = place.next
    if not place and (place := <Forbidden*>calloc(1, sizeof(Forbidden))):
        place.next, forbidden = forbidden, place
    if place:
        place.start, place.why = start, why
        private_cas(&place.size, place.size, size)  # last, and after a barrier
        handle_faults()
    return place


@cython.no_gc
cdef class Vacancy:
    """For as long as it lives, a fault at these addresses is put down to a sleeping mirror."""

    cdef Forbidden* forbidden

    def __cinit__(self, uintptr_t address, size_t size):
        self.forbidden = forbid(NULL, address, size, ASLEEP)

    def __dealloc__(self):
        if self.forbidden:
            self.forbidden.size = 0


@cython.no_gc
cdef class Mapping:
    def __init__(self, uintptr_t address, size_t size, int device, bint needs_cuda, bint readonly):
        self.address, self.size, self.device, self.needs_cuda = address, size, device, needs_cuda
        self.readonly = readonly
        if readonly and device < 0:
            self.forbidden = forbid(NULL, address, size, READ_ONLY_WRITE)

    def __dealloc__(self):
        if self.forbidden:
            self.forbidden.size = 0

    def close(self):
        if self.forbidden:
            self.forbidden.size, self.forbidden = 0, NULL

    # In a forked child that could not keep its blocks: any access faults from now on.
    cdef void bar(self) noexcept:
        cdef uintptr_t start = self.address // getpagesize() * getpagesize()
        if self.device < 0 and not self.barred:
            self.barred = True
            mprotect(<void*>start, self.address + self.size - start, PROT_NONE)
            self.forbidden = forbid(self.forbidden, self.address, self.size, LOST_IN_FORK)
