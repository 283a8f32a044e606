"""Decides which bytes to copy, so that arrays that shared storage still do and nothing else comes along."""

cimport cython
from ipcmem.client.objects.payload cimport ELEMENT_ALIGNMENT, PIECE_ALIGNMENT, TORCH
from ipcmem.ledger.layout cimport ALIGNMENT

import numpy
from ipcmem.interop.strided import packed_strides

cdef enum:
    MOST_UNTANGLED = 64
    MOST_WORK = 10_000  # for numpy to tell whether two arrays have an element in common


@cython.final
@cython.no_gc
cdef class Piece(Copy):
    """What one copy takes: a range of addresses as it is, or the elements of equal strided arrays."""

    @property
    def size(self):
        return self.padding + self.nbytes

    @property
    def is_pickle(self):
        return self.members is None

    cdef void join(self, Part part) noexcept:
        self.members.append(part)
        self.source, self.high = min(self.source, part.low), max(self.high, part.high)
        self.base, self.nbytes = part.base or self.base, self.high - self.source

    cdef bint has(self, int kind) noexcept:
        for part in self.members:
            if (<Part>part).kind == kind:
                return True
        return False

    cdef bint is_sparse(self) noexcept:
        cdef int64_t left = self.nbytes
        for part in self.members:
            left -= min((<Part>part).nbytes, left)
        return left > 0

    # Equal arrays with gaps are gathered, and each member gets the strides that it will have. That is C order on the
    # host. On a GPU the dimensions keep their order in memory, so that a channels-last slice stays channels-last.
    cdef int settle(self) except -1:
        cdef Part part, first = self.members[0]
        if len(self.members) > 1:
            self.padding = self.source % PIECE_ALIGNMENT
        if self.nbytes <= first.nbytes:
            return 0
        for part in self.members:
            if not part.is_like(first):
                return 0
        order = range(len(first.shape))
        if self.device >= 0:
            order = [i for _, i in sorted([(-abs(stride), i) for i, stride in enumerate(first.strides)])]
        self.shape, self.strides = tuple([first.shape[i] for i in order]), tuple([first.strides[i] for i in order])
        self.source, self.nbytes, self.itemsize, self.padding = first.address, first.nbytes, first.itemsize, 0
        strides = tuple([stride for _, stride in sorted(zip(order, packed_strides(self.shape, self.itemsize)))])
        for part in self.members:
            part.strides, part.low, part.high = strides, self.source, self.source + self.nbytes
        return 0

    # Tells each member where it is, given where `source` is. Tensors get one storage, as torch.save expects of them.
    cdef int locate_members(self, Reference reference, int64_t offset, bint in_place) except -1:
        cdef Part part
        cdef uintptr_t start = self.high, end = 0
        cdef list aliases = []
        for part in self.members:
            part.reference, part.offset = reference, offset + <int64_t>(part.address - self.source)
            part.readonly &= in_place
            if part.kind == TORCH and len(self.members) > 1:
                aliases.append(part)
                start, end = min(start, part.low), max(end, part.high)
                if in_place and <int64_t>(self.source - part.base) <= offset:
                    start = min(start, part.base)
        for part in aliases:
            if (part.address - start) % part.itemsize and self.shape is None:
                start -= start % ELEMENT_ALIGNMENT
        if len(aliases) > 1:
            storage = offset + <int64_t>(start - self.source), end - start
            for part in aliases:
                part.storage = storage
        return 0


cdef Piece new_piece(Part part):
    cdef Piece piece = Piece.__new__(Piece)
    piece.members, piece.owner, piece.device = [], part.owner, part.device
    piece.source, piece.high = part.low, part.high
    piece.join(part)
    return piece


# Arrays belong together if they overlap. Where they have `one_block` anyway, so do tensors over one storage if that
# costs no byte: when they lie end to end, as an LSTM's weights do, or when they stay `in_place`.
cdef list overlapping(list parts, bint one_block, bint in_place):
    cdef Part part
    cdef Piece last = None
    cdef list pieces = []
    parts.sort()
    for part in parts:
        if not part.nbytes:
            pieces.append(new_piece(part))
        elif last is not None and part.device == last.device and (
            part.low < last.high
            or (one_block and part.base and part.base == last.base and (in_place or part.low == last.high))
        ):
            last.join(part)
        else:
            last = new_piece(part)
            pieces.append(last)
    return pieces


cdef bint share_elements(Part left, Part right) except -1:
    try:
        return numpy.shares_memory(left.elements(), right.elements(), max_work=MOST_WORK)
    except numpy.exceptions.TooHardError:
        return True


# Two columns of a table overlap in range, but have no element in common.
cdef list untangle(list parts):
    cdef list groups = []
    for part in parts:
        linked = [group for group in groups if any([share_elements(part, other) for other in group])]
        groups = [group for group in groups if group not in linked] + [sum(linked, [part])]
    return groups


cdef list pieces_to_copy(list parts, bint one_block):
    cdef Piece piece, found
    cdef list pieces = []
    for found in [new_piece(parts[0])] if len(parts) == 1 else overlapping(parts, one_block, False):
        if 1 < len(found.members) <= MOST_UNTANGLED and found.is_sparse():
            for group in untangle(found.members):
                piece = new_piece(group[0])
                for part in group[1:]:
                    piece.join(part)
                pieces.append(piece)
        else:
            pieces.append(found)
    for piece in pieces:
        piece.settle()
    return pieces


# A block of its own for each piece, so that keeping one array does not keep the others. False if any is lacking.
cdef bint take_blocks(list pieces) except -1:
    cdef Piece piece
    for piece in pieces:
        piece.reference = piece.pool.take(piece.padding + piece.nbytes)
        if piece.reference is None:
            for piece in pieces:
                piece.reference = None
            return False
    return True


cpdef int64_t aligned(int64_t end) noexcept:
    """Where the next piece starts in a block that several share."""
    return (end + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT


# One block for them all. False if none is free, or if they are not all arrays for one pool.
cdef bint take_one_block(list pieces) except -1:
    cdef Piece piece, first = pieces[0]
    cdef int64_t end = 0
    for piece in pieces:
        if piece.pool is not first.pool or piece.members is None:
            return False
        piece.start = aligned(end)
        end = piece.start + piece.padding + piece.nbytes
    cdef Reference reference = first.pool.take(end)
    for piece in pieces:
        piece.reference = reference
    return reference is not None
