"""The arrays in an object: which they are, where each one is, and how it is laid out."""

cimport cython
cimport numpy as cnp
from cpython.exc cimport PyErr_Clear
from cpython.memoryview cimport PyMemoryView_GET_BUFFER
from cpython.object cimport PyObject
from ipcmem.client.memory.base_buffer cimport BaseBuffer, load_torch, look_up_dtype, tensor_type, torch_exchange
from ipcmem.client.objects.builtin cimport holds_only_builtins
from ipcmem.client.objects.payload cimport BUFFER, BYTES, CUPY, NUMPY, PARAMETER, PLAIN, REFERENCE, REQUIRES_GRAD
from ipcmem.client.objects.payload cimport SPECIAL, TORCH
from ipcmem.client.references.reference cimport reference_at
from ipcmem.interop.capsule cimport DLPACK_CPU, DLPACK_CUDA, Tensor
from ipcmem.interop.shapes cimport MAX_DIMENSIONS, bytes_in

import sys
from ipcmem.client.objects import arrays
from ipcmem.interop import cupy as interop_cupy, dtypes, torch as interop_torch
from ipcmem.interop.strided import Strided, packed_strides

cnp.import_array()

cdef dict kinds = {}  # by type
cdef dict torch_dtypes = {}  # to what `look_up_dtype` gives
cdef tuple BYTE = look_up_dtype("uint8")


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


def may_hold_tensors(obj):
    """Quicker: the garbage collector tracks every dict that has a tensor, or anything that could have one."""
    return not holds_only_builtins(<PyObject*>obj, set(), 0, True)
