# The index that finds a reference again from an address, for arrays that only view a pool.

cdef extern from "<search.h>" nogil:
    ctypedef int (*Compare)(const void*, const void*) noexcept nogil
    void* tsearch(const void*, void**, Compare)
    void* tfind(const void*, void**, Compare)
    void* tdelete(const void*, void**, Compare)

# Spans of live blocks are equal or apart. They are ordered by their start, and then by their use.
cdef struct Span:
    uintptr_t start
    uintptr_t end
    uintptr_t use  # {whether the reference is a value's: 1, the address of its narrow fencer or 0: 63}
    PyObject* reference  # NULL while it is not in the index

cdef void* spans = NULL


cdef inline int order(uintptr_t a, uintptr_t b) noexcept nogil:
    return (a > b) - (a < b)


cdef int compare_spans(const void* left, const void* right) noexcept nogil:
    cdef Span* a = <Span*>left
    cdef Span* b = <Span*>right
    return order(a.start, b.start) or order(a.use, b.use) or order(<uintptr_t>a, <uintptr_t>b)


cdef int compare_address(const void* address, const void* span) noexcept nogil:
    return (<uintptr_t>address >= (<Span*>span).end) - (<uintptr_t>address < (<Span*>span).start)


cdef int match_lower_use(const void* key, const void* span) noexcept nogil:
    return order((<Span*>key).start, (<Span*>span).start) or -((<Span*>span).use >= (<Span*>key).use)


cdef int match_higher_use(const void* key, const void* span) noexcept nogil:
    return order((<Span*>key).start, (<Span*>span).start) or (<Span*>span).use <= (<Span*>key).use


cdef int add_span(Span* span, Reference reference) except -1:
    span.use = bit(63) * reference.is_value | (0 if reference.narrow is None else <uintptr_t><void*>reference.narrow)
    if not tsearch(span, &spans, compare_spans):
        raise MemoryError
    span.reference = <PyObject*>reference
    return 0


cdef inline void remove_span(Span* span) noexcept:
    if span.reference:
        tdelete(span, &spans, compare_spans)
        span.reference = NULL


# The reference to the block at an address, or None. It also gives the offset, and whether that mapping is read-only.
#
# An address does not tell which reference it came from. So it is a value's only if they all are, and if they name
# different streams, only a wide fence is safe.
cdef Reference reference_at(uintptr_t address, int64_t* offset, bint* readonly):
    cdef Span** node = <Span**>tfind(<void*>address, &spans, compare_address)
    if not node:
        return None
    cdef Span* span = node[0]
    cdef Span first_value = Span(span.start, 0, bit(63), NULL)
    if span.use >= bit(63) and (node := <Span**>tfind(&first_value, &spans, match_lower_use)):
        span = node[0]
    cdef Reference reference = <Reference>span.reference
    offset[0], readonly[0] = address - span.start, span == &reference.spans[1] and reference.protected.readonly
    if reference.narrow is not None and (tfind(span, &spans, match_lower_use) or tfind(span, &spans, match_higher_use)):
        reference = reference.twin(())
        reference.expose(readonly[0])
    return reference


def locate(uintptr_t address):
    """The reference to the block at an address, the offset in it and whether the mapping is read-only; or None."""
    cdef int64_t offset = 0
    cdef bint readonly = False
    cdef Reference reference = reference_at(address, &offset, &readonly)
    return None if reference is None else (reference, offset, readonly)


def share_at(uintptr_t address):
    """Makes the bytes at an address shared for as long as the result lives. None if they are in no pool."""
    cdef int64_t offset = 0
    cdef bint readonly = False
    cdef Reference reference = reference_at(address, &offset, &readonly)
    if reference is not None and reference.is_value:
        reference = reference.shared_twin()
        reference.map(readonly, True)
    return reference
