# The index that finds a reference again from an address, for arrays that only view a pool.

cdef extern from "<search.h>" nogil:
    ctypedef int (*Compare)(const void*, const void*) noexcept nogil
    void* tsearch(const void*, void**, Compare)
    void* tfind(const void*, void**, Compare)
    void* tdelete(const void*, void**, Compare)

# Spans of live blocks are equal or apart. They are ordered by their start, and then by their reference's stream.
cdef struct Span:
    uintptr_t start
    uintptr_t end
    uintptr_t stream  # the address of the reference's narrow fencer, or 0
    PyObject* reference  # NULL while it is not in the index

cdef void* spans = NULL


cdef inline int order(uintptr_t a, uintptr_t b) noexcept nogil:
    return (a > b) - (a < b)


cdef int compare_spans(const void* left, const void* right) noexcept nogil:
    cdef Span* a = <Span*>left
    cdef Span* b = <Span*>right
    return order(a.start, b.start) or order(a.stream, b.stream) or order(<uintptr_t>a, <uintptr_t>b)


cdef int compare_address(const void* address, const void* span) noexcept nogil:
    return (<uintptr_t>address >= (<Span*>span).end) - (<uintptr_t>address < (<Span*>span).start)


cdef int match_lower_stream(const void* key, const void* span) noexcept nogil:
    return order((<Span*>key).start, (<Span*>span).start) or -((<Span*>span).stream >= (<Span*>key).stream)


cdef int match_higher_stream(const void* key, const void* span) noexcept nogil:
    return order((<Span*>key).start, (<Span*>span).start) or (<Span*>span).stream <= (<Span*>key).stream


cdef int add_span(Span* span, Reference reference) except -1:
    span.stream = 0 if reference.narrow is None else <uintptr_t><void*>reference.narrow
    if not tsearch(span, &spans, compare_spans):
        raise MemoryError
    span.reference = <PyObject*>reference
    return 0


cdef inline void remove_span(Span* span) noexcept:
    if span.reference:
        tdelete(span, &spans, compare_spans)
        span.reference = NULL


# The reference to the block at an address, or None. It also gives the offset, and whether that mapping is read-only.
cdef Reference reference_at(uintptr_t address, int64_t* offset, bint* readonly):
    cdef Span** node = <Span**>tfind(<void*>address, &spans, compare_address)
    if not node:
        return None
    cdef Span* span = node[0]
    cdef Reference reference = <Reference>span.reference
    offset[0], readonly[0] = address - span.start, span == &reference.spans[1] and reference.protected.readonly
    # An address does not tell which reference it came from. If they name different streams, only a wide fence is safe.
    if span.stream and (tfind(span, &spans, match_lower_stream) or tfind(span, &spans, match_higher_stream)):
        reference = reference.session.acquire(reference.ref.block, reference.ref.generation)
        reference.expose(readonly[0])
    return reference


def locate(uintptr_t address):
    """The reference to the block at an address, the offset in it and whether the mapping is read-only; or None."""
    cdef int64_t offset = 0
    cdef bint readonly = False
    cdef Reference reference = reference_at(address, &offset, &readonly)
    return None if reference is None else (reference, offset, readonly)
