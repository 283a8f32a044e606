# What native code needs of the C library: the clock, and threads that run no Python.

from libc.stdint cimport uint64_t
from posix.signal cimport SIG_SETMASK, sigfillset, sigset_t
from posix.time cimport CLOCK_MONOTONIC, clock_gettime, timespec

cdef extern from "<pthread.h>" nogil:
    ctypedef unsigned long pthread_t
    pthread_t pthread_self()
    int pthread_create(pthread_t*, void*, void* (*)(void*) noexcept nogil, void*)
    int pthread_join(pthread_t, void**)
    int pthread_sigmask(int, const sigset_t*, sigset_t*)
    int pthread_atfork(void (*)() noexcept nogil, void (*)() noexcept nogil, void (*)() noexcept nogil)
    int sched_yield()

cdef extern from "<unistd.h>" nogil:
    int getpagesize()
    # For this process's private memory. What is shared changes only by the steps in `ledger`.
    uint64_t private_add "__sync_fetch_and_add"(uint64_t*, uint64_t)
    bint private_cas "__sync_bool_compare_and_swap"(uint64_t*, uint64_t, uint64_t)


cdef inline double monotonic() noexcept nogil:
    cdef timespec now
    clock_gettime(CLOCK_MONOTONIC, &now)
    return now.tv_sec + now.tv_nsec * 1e-9

# Returns an error number, or 0. The thread takes no signals, which are for the program's own.
cdef inline int start_thread(pthread_t* thread, void* (*run)(void*) noexcept nogil, void* argument) noexcept nogil:
    cdef sigset_t everything, before
    sigfillset(&everything)
    pthread_sigmask(SIG_SETMASK, &everything, &before)
    cdef int failure = pthread_create(thread, NULL, run, argument)
    pthread_sigmask(SIG_SETMASK, &before, NULL)
    return failure
