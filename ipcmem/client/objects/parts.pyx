"""The arrays in an object, and the pieces of memory to copy for them.

Arrays that shared storage still do afterwards, and no other bytes come along.
"""

cimport cython
cimport numpy as cnp
from cpython.exc cimport PyErr_Clear
from cpython.memoryview cimport PyMemoryView_GET_BUFFER
from cpython.object cimport PyObject
from ipcmem.client.memory.base_buffer cimport BaseBuffer, load_torch, look_up_dtype, tensor_type, torch_exchange
from ipcmem.client.objects.builtin cimport holds_only_builtins, is_builtin
from ipcmem.client.objects.payload cimport BUFFER, BYTES, CUPY, ELEMENT_ALIGNMENT, NUMPY, PARAMETER, PIECE_ALIGNMENT
from ipcmem.client.objects.payload cimport PLAIN, REFERENCE, REQUIRES_GRAD, SPECIAL, TORCH
from ipcmem.client.references.reference cimport reference_at
from ipcmem.interop.capsule cimport DLPACK_CPU, DLPACK_CUDA, Tensor
from ipcmem.interop.shapes cimport MAX_DIMENSIONS, bytes_in
from ipcmem.ledger.layout cimport ALIGNMENT

import numpy
import sys
from types import BuiltinFunctionType, FunctionType, ModuleType
from ipcmem.client.objects import arrays, spans
from ipcmem.interop import cupy as interop_cupy, dtypes, torch as interop_torch
from ipcmem.interop.strided import Strided, packed_strides

cnp.import_array()

cdef dict kinds = {}  # by type
cdef dict torch_dtypes = {}  # to what `look_up_dtype` gives
cdef tuple BYTE = look_up_dtype("uint8")
cdef int64_t SPANS_FROM = 2 * spans.LEAST_BYTES

cdef enum:
    MOST_UNTANGLED = 64
    MOST_WORK = 10_000  # for numpy to tell whether two arrays have an element in common


cdef bint pickles_like(cls, base) except -1:
    names = "__reduce_ex__", "__reduce__", "__setstate__"
    return issubclass(cls, base) and all([getattr(cls, name) is getattr(base, name) for name in names])


# A subclass with pickling of its own is left to that, and any plain arrays in its state are still found.
cdef int classify(cls) except -1:
    if issubclass(cls, BaseBuffer) or cls is Reference:
        return REFERENCE if cls is Reference else BUFFER
    if pickles_like(cls, cnp.ndarray):
        return NUMPY if cls is cnp.ndarray else SPECIAL
    if cls is memoryview or cls is getattr(sys.modules.get("numpy.ma"), "MaskedArray", None):
        return SPECIAL
    if cls is getattr(sys.modules.get("cupy"), "ndarray", None):
        return CUPY
    if hasattr(library := sys.modules.get("torch"), "nn"):
        if cls is library.Tensor or cls is library.nn.Parameter:
            return TORCH
        if cls is library.UntypedStorage or cls is library.TypedStorage:
            return SPECIAL
        if pickles_like(cls, library.Tensor) and cls.__torch_dispatch__ is library.Tensor.__torch_dispatch__:
            return SPECIAL
    return SPECIAL if "__reduce_in_parcel__" in vars(cls) else PLAIN


cdef int kind_of_type(type cls) except -1:
    kind = kinds.get(cls)
    if kind is None:
        if len(kinds) > 4096:
            kinds.clear()  # it keeps classes alive
        kind = kinds[cls] = classify(cls)
    return kind


# Whether `arrays.reduce_special` reduces it, given that it is no part.
cdef bint is_special(obj, int kind) except -1:
    return kind == SPECIAL or kind == TORCH or (type(obj) is FunctionType and obj.__name__ == "_rebuild_tensor_v3")


@cython.final
@cython.no_gc
@cython.freelist(16)
cdef class Part:
    def __lt__(self, Part other):
        return self.device < other.device or (self.device == other.device and self.low < other.low)

    # On addresses alone, so that those of a GPU will do.
    cdef elements(self):
        strides = packed_strides(self.shape, self.itemsize) if self.strides is None else self.strides
        return Strided(self.owner, self.address, self.shape, strides, cnp.dtype(f"V{self.itemsize}")).elements()

    cdef bint is_like(self, Part other) except -1:
        return (
            self.address == other.address and self.itemsize == other.itemsize and self.shape == other.shape
            and self.strides == other.strides
        )

    # Of an array that is apart, which only numpy's can be if it has strides.
    cdef bint is_irregular(self) noexcept:
        return self.strides is not None and not cnp.PyArray_IS_F_CONTIGUOUS(<cnp.ndarray>self.owner)

    cdef int require_elements(self) except -1:
        if not self.base or self.high - self.base > <uintptr_t>self.owner.untyped_storage().nbytes():
            interop_torch.require_elements(self.owner, "send")
        return 0

    # Returns the reference under it, if it lies in one of that daemon's pools. It is not yet the part's.
    cdef Reference find_in_pool(self, BaseSession session):
        cdef bint protected = False
        cdef Reference reference = reference_at(self.address, &self.offset, &protected)
        if reference is None or reference.session is not session:
            return None
        if not reference.covers(self.offset - <int64_t>(self.address - self.low), self.high - self.low):
            raise ValueError("an array that begins in a pool reaches outside its buffer")
        self.readonly |= protected
        return reference


cdef Part new_part(int kind, owner, uintptr_t address, int device, tuple shape, tuple strides, tuple dtype):
    cdef Part part = Part.__new__(Part)
    cdef int64_t reach
    part.kind, part.owner, part.address, part.device = kind, owner, address, device
    part.itemsize, part.wire_dtype = (<cnp.dtype>dtype[0]).itemsize, dtype[1]
    part.shape, part.nbytes = shape, bytes_in(shape, part.itemsize)
    part.strides = strides if part.nbytes else None
    part.low, part.high = address, address + (part.nbytes if part.strides is None else part.itemsize)
    for i in range(0 if part.strides is None else len(shape)):
        reach = (<int64_t>shape[i] - 1) * <int64_t>strides[i]
        part.low += min(reach, 0)
        part.high += max(reach, 0)
    return part


# Each of these returns None to leave the object to pickle.

cdef Part numpy_part(obj):
    cdef cnp.ndarray array = <cnp.ndarray>obj
    if array.dtype.hasobject or not cnp.PyArray_ITEMSIZE(array):
        return None
    cdef Part part = new_part(
        NUMPY, array, <uintptr_t>cnp.PyArray_DATA(array), -1, obj.shape,
        None if cnp.PyArray_IS_C_CONTIGUOUS(array) else obj.strides, look_up_dtype(array.descr),
    )
    part.readonly = not cnp.PyArray_ISWRITEABLE(array)
    return part


cdef Part bytes_part(memoryview raw):
    cdef Py_buffer* buffer = PyMemoryView_GET_BUFFER(raw)
    cdef Part part = new_part(BYTES, raw, <uintptr_t>buffer.buf, -1, (buffer.len,), None, BYTE)
    part.readonly = buffer.readonly
    return part


cdef Part described_part(array, int kind):
    found = interop_cupy.describe(array) if kind == CUPY else arrays.layout_of(array)
    if found is None:
        return None
    device = -1 if found.device is None else found.device
    return new_part(kind, found.owner, found.address, device, found.shape, found.strides, look_up_dtype(found.dtype))


cdef Part torch_part(tensor):
    if tensor.__dict__:
        return None
    load_torch()
    cdef int flags = (PARAMETER if type(tensor) is not tensor_type else 0) | (REQUIRES_GRAD * tensor.requires_grad)
    if flags & REQUIRES_GRAD:
        tensor = tensor.detach()  # or the copy would keep its graph alive
    cdef Part part = exchanged_part(tensor)
    if part is None:
        part = described_part(tensor, TORCH)
    if part is None:
        return None
    part.flags, part.base = flags, part.address - <int64_t>part.owner.storage_offset() * part.itemsize
    return part


# None if the exchange table cannot tell all. It would, for one, say nothing of a pending conjugation.
cdef Part exchanged_part(tensor):
    cdef Tensor found
    cdef int64_t packed = 1
    cdef int i
    cdef bint contiguous = True
    spec = tensor.dtype
    cdef tuple dtype = torch_dtypes.get(spec)
    if dtype is None and dtypes.of_torch(spec) is not None:
        dtype = torch_dtypes[spec] = look_up_dtype(spec)
    if not torch_exchange or dtype is None or tensor.is_neg():
        return None
    if (<cnp.dtype>dtype[0]).kind == b"c" and tensor.is_conj():
        return None
    if torch_exchange.describe(<void*>tensor, &found):
        PyErr_Clear()
        return None
    if found.device_type != DLPACK_CPU and found.device_type != DLPACK_CUDA:
        return None
    for i in reversed(range(found.ndim if found.strides else 0)):
        contiguous &= found.shape[i] == 1 or found.strides[i] == packed
        packed *= found.shape[i]
    return new_part(
        TORCH, tensor, <uintptr_t>found.data + found.byte_offset,
        found.device_id if found.device_type == DLPACK_CUDA else -1,
        tuple([found.shape[i] for i in range(found.ndim)]),
        None if contiguous else tuple([found.strides[i] * (found.bits // 8) for i in range(found.ndim)]), dtype,
    )


# The shape, dtype and size of a plain tensor in C order; None for any other.
cdef tuple whole_layout(tensor):
    load_torch()
    if type(tensor) is not tensor_type or tensor.requires_grad or tensor.ndim > MAX_DIMENSIONS:
        return None
    cdef Part part = exchanged_part(tensor)
    if part is None or part.strides is not None or not part.nbytes or type(part.wire_dtype) is not str:
        return None
    if 1 in part.shape and tensor.stride() != packed_strides(part.shape, 1):
        return None
    return part.shape, part.wire_dtype, part.nbytes


def are_inert(*objects):
    """Whether pickling them is sure to run none of the program's own code."""
    cdef int kind
    for obj in objects:
        if type(obj) is type or (type(obj) is BuiltinFunctionType and type(obj.__self__) is ModuleType):
            continue
        kind = kind_of_type(type(obj))
        if not (kind == BUFFER or kind == TORCH or (not obj.dtype.hasobject if kind == NUMPY else is_builtin(obj))):
            return False
    return True


def may_hold_tensors(obj):
    """Quicker: the garbage collector tracks every dict that has a tensor, or anything that could have one."""
    return not holds_only_builtins(<PyObject*>obj, set(), 0, True)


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
        if self.nbytes <= first.nbytes and not (first.is_apart and first.is_irregular()):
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
        if not part.nbytes or part.is_apart:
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


cpdef list common_blocks(list pieces):
    """Lays out pieces of one pool end to end, and returns the size and the pieces of each block that they share."""
    cdef Piece piece
    cdef int64_t base, end = 0
    cdef list members, blocks = []
    for piece in pieces:
        piece.start = aligned(end)
        end = piece.start + piece.padding + piece.nbytes
    info = piece.pool.info
    if len(pieces) == 1 or end < SPANS_FROM:
        return [(end, pieces)]
    cuts = spans.cuts(tuple([each.start for each in pieces] + [end]), info.largest_buffer, info.capacity)
    for first, last in zip(cuts, cuts[1:]):
        members = pieces[first:last]
        base = members[0].start
        for piece in members:
            piece.start -= base
        blocks.append((piece.start + piece.padding + piece.nbytes, members))
    return blocks


# False if any is lacking, or if they are not all arrays for one pool.
cdef bint take_common_blocks(list pieces) except -1:
    cdef Piece piece, first = pieces[0]
    cdef Reference reference
    for piece in pieces:
        if piece.pool is not first.pool or piece.members is None:
            return False
    for size, members in common_blocks(pieces):
        reference = first.pool.take(size)
        for piece in pieces if reference is None else members:
            piece.reference = reference
        if reference is None:
            return False
    return True
