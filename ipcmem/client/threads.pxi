# Threads that run no Python.

cdef extern from "<pthread.h>" nogil:
    ctypedef unsigned long pthread_t
    int pthread_create(pthread_t*, void*, void* (*)(void*) noexcept nogil, void*)
    int pthread_join(pthread_t, void**)
    int pthread_sigmask(int, const sigset_t*, sigset_t*)


# Returns an error number, or 0. The thread takes no signals, which are for the program's own.
cdef int start_thread(pthread_t* thread, void* (*function)(void*) noexcept nogil, void* argument) noexcept nogil:
    cdef sigset_t everything, before
    sigfillset(&everything)
    pthread_sigmask(SIG_SETMASK, &everything, &before)
    cdef int failure = pthread_create(thread, NULL, function, argument)
    pthread_sigmask(SIG_SETMASK, &before, NULL)
    return failure
