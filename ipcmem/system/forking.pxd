from libc.stdint cimport uint64_t

# Changes inside fork() itself. A child runs destructors before any Python hook, and until `Heir.inherit` the
# records that they know of are still the parent's.
cdef uint64_t incarnation
cdef bint cuda_lost  # this process was forked after CUDA began, so CUDA cannot work in it
cdef uint64_t number_fork() noexcept nogil
