# The arrays in an object: where each one is, and how it is laid out.

cpdef enum Kind:
    PLAIN = 0  # not a part: pickled as usual
    SPECIAL = 1  # not a part, but the Python side reduces it
    BUFFER = 2
    REFERENCE = 3
    NUMPY = 4
    TORCH = 5
    CUPY = 6
    BYTES = 7  # a buffer that the pickler offered out of band

# These go with a tensor's kind.
cdef enum:
    KIND_BITS = 7
    REQUIRES_GRAD = 8
    PARAMETER = 16
    SHARED_STORAGE = 32  # with torch's meaning

cdef dict kinds = {}  # by type
cdef dict torch_dtypes = {}  # to what `look_up_dtype` gives
cdef tuple BYTE = look_up_dtype("uint8")


cdef inline int kind_of_type(type cls) except -1:
    kind = kinds.get(cls)
    if kind is None:
        if len(kinds) > 4096:
            kinds.clear()  # it keeps classes alive
        kind = kinds[cls] = int(arrays.classify(cls))
    return kind


@cython.final
@cython.no_gc
@cython.freelist(16)
cdef class Part:
    cdef int kind, flags
    cdef readonly object owner
    cdef readonly uintptr_t address
    cdef uintptr_t low, high  # its first byte, and the one after its last
    cdef uintptr_t base  # where a tensor's storage begins, or 0
    cdef int device
    cdef int64_t nbytes
    cdef readonly int64_t itemsize
    cdef readonly tuple shape
    cdef tuple strides  # None for C order
    cdef object wire_dtype
    cdef bint readonly
    cdef bint is_value  # the receiver gets one of its own
    cdef bint on_streams  # it is private, and GPU work may be writing it
    # Where a receiver finds it: in a block, or if there is none among the bytes that ride in the message.
    cdef Reference reference
    cdef int64_t offset
    cdef tuple storage  # the offset and size of the bytes that ride, or of the storage that tensors have in common

    def __lt__(self, Part other):
        return self.device < other.device or (self.device == other.device and self.low < other.low)

    cpdef tuple byte_strides(self):
        return packed_strides(self.shape, self.itemsize) if self.strides is None else self.strides

    cdef inline bint is_like(self, Part other) except -1:
        return (
            self.address == other.address and self.itemsize == other.itemsize and self.shape == other.shape
            and self.strides == other.strides
        )

    cdef inline int require_elements(self) except -1:
        if not self.base or self.high - self.base > <uintptr_t>self.owner.untyped_storage().nbytes():
            interop_torch.require_elements(self.owner, "send")
        return 0

    # Returns the reference under it, if it lies in one of that daemon's pools. It is not yet the part's.
    cdef Reference find_in_pool(self, Session session):
        cdef bint protected = False
        cdef Reference reference = reference_at(self.address, &self.offset, &protected)
        if reference is None or reference.session is not session:
            return None
        if not is_inside(reference, self.offset - <int64_t>(self.address - self.low), self.high - self.low):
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

cdef Part numpy_part(cnp.ndarray array):
    if array.dtype.hasobject or not cnp.PyArray_ITEMSIZE(array):
        return None
    cdef Part part = new_part(
        NUMPY, array, <uintptr_t>cnp.PyArray_DATA(array), -1, (<object>array).shape,
        None if cnp.PyArray_IS_C_CONTIGUOUS(array) else (<object>array).strides, look_up_dtype(array.descr),
    )
    part.readonly = not cnp.PyArray_ISWRITEABLE(array)
    return part


cdef Part bytes_part(memoryview raw):
    cdef Py_buffer* buffer = PyMemoryView_GET_BUFFER(raw)
    cdef Part part = new_part(BYTES, raw, <uintptr_t>buffer.buf, -1, (buffer.len,), None, BYTE)
    part.readonly = buffer.readonly
    return part


cdef Part described_part(array, int kind):
    found = arrays.layout_of(array, kind)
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


# Another library's, which multiprocessing's pickler had before ours.
cdef object former_override = getattr(ForkingPickler, "reducer_override", None)


def reducer_override(pickler, obj):
    """For multiprocessing's pickler. A registered reducer would not do: torch replaces those when it is imported."""
    if former_override is not None and (reduced := former_override(pickler, obj)) is not NotImplemented:
        return reduced
    cdef int kind = kind_of_type(type(obj))
    return tensors.reduce_for_multiprocessing(obj) if kind == TORCH or kind == SPECIAL else NotImplemented


# Whether another library has a say in that pickler, before or after us.
cdef inline bint has_rival() except -1:
    return former_override is not None or ForkingPickler.reducer_override is not reducer_override
