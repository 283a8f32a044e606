# cython: binding=True
"""A typed, strided window on a block, and its views as a numpy array and as a tensor."""

cimport cython
cimport numpy as cnp
from cpython.buffer cimport PyObject_GetBuffer
from cpython.bytearray cimport PyByteArray_FromStringAndSize
from cpython.object cimport PyObject
from cpython.ref cimport Py_INCREF, Py_XDECREF
from libc.string cimport memcpy
from ipcmem.interop.capsule cimport DLPACK_CPU, DLPACK_CUDA, exchange_of, manage
from ipcmem.interop.shapes cimport MAX_DIMENSIONS, bytes_in

import operator
from ipcmem.interop import capsule, dtypes, libraries, torch as interop_torch

cdef extern from *:
    """
    #define new_array(descr, ndim, shape, strides, data, flags) \\
        PyArray_NewFromDescr(&PyArray_Type, (PyArray_Descr *)(descr), ndim, shape, strides, data, flags, NULL)
    #define new_instance(type, arguments) ((PyTypeObject *)(type))->tp_new((PyTypeObject *)(type), arguments, NULL)
    #define raise_current_error() (-1)
    """
    object new_array(object, int, cnp.npy_intp*, cnp.npy_intp*, void*, int)
    object new_instance(type, tuple)
    int raise_current_error() except -1

cnp.import_array()

cdef int64_t PHANTOM = <int64_t>1 << 46
cdef type buffer_class = None

torch = None
tensor_type = None
cdef bint torch_has_cuda = False  # only its Python importer starts CUDA
cdef dict torch_recipes = {}

# From any way to name a dtype, to the dtype and its shortest form in a pickle.
cdef dict known_dtypes = {}


def set_buffer_class(type cls):
    """The subclass that every new buffer is an instance of."""
    global buffer_class
    buffer_class = cls


cdef tuple look_up_dtype(spec):
    try:
        found = known_dtypes.get(spec)
    except TypeError:  # a list of fields
        found = None
    # Equal dtypes can differ in their metadata.
    if found is None or (isinstance(spec, cnp.dtype) and spec is not found[0] and spec.metadata is not None):
        found = dtypes.resolve(spec)
        if isinstance(found[1], str) and len(known_dtypes) < 4096 and getattr(spec, "__hash__", None):
            known_dtypes[spec] = found
    return <tuple>found


cdef tuple checked_shape(shape):
    if type(shape) is tuple:
        for extent in <tuple>shape:
            if type(extent) is not int:
                break
        else:
            return <tuple>shape
    elif type(shape) is int:
        return (shape,)
    try:
        if isinstance(shape, (str, bytes, bool, dict, set)):
            raise TypeError
        if hasattr(shape, "__len__") and getattr(shape, "ndim", 1):
            return tuple([operator.index(extent) for extent in shape])
        return (operator.index(shape),)
    except TypeError:
        raise TypeError(f"shape must be an integer or a sequence of integers, not {shape!r}") from None


@cython.no_gc
cdef class BaseBuffer:
    def __init__(self, *args, **kwargs):
        raise TypeError("a Buffer comes from a pool: use pool.empty(), pool.zeros() or pool.copy_from()")

    @property
    def ndim(self):
        return len(self.shape)

    @property
    def size(self):
        return self.nbytes // self.itemsize

    @property
    def strides(self):
        cdef int64_t stride = self.itemsize if self.nbytes else 0
        if self.explicit_strides is not None:
            return self.explicit_strides
        cdef tuple strides = ()
        for i in reversed(range(len(self.shape))):
            strides = (stride,) + strides
            stride *= <int64_t>self.shape[i] if stride else 0
        return strides

    @property
    def _reference(self):
        return self.reference

    @property
    def ptr(self):
        """The address of the first element, on the GPU for a device buffer. Valid while the buffer lives."""
        cdef Mapping mapping = self.reference.expose(self.readonly)
        if mapping.device_address or mapping.pinnable:
            self.reference.note_beyond_torch()
        return self.address(mapping)

    def numpy(self):
        """The bytes of a host or pinned buffer as a numpy array, without a copy."""
        return self.viewed().as_numpy()

    def torch(self):
        """The bytes as a torch tensor, without a copy."""
        return tensor_of(self.viewed())

    # A view that the program takes of a buffer is shared, also where `buffer_of` found the buffer under a value.
    cdef BaseBuffer viewed(self):
        if not self.reference.is_value:
            return self
        return make_buffer(
            self.reference.shared_twin(), self.shape, self.dtype, self.offset, self.explicit_strides, self.readonly
        )

    def _viewed(self):
        return self.viewed()

    cdef as_numpy(self):
        cdef Mapping mapping = self.reference.expose(self.readonly)
        if mapping.device >= 0:
            raise TypeError("numpy cannot view a device buffer: use copy_to_host(), torch() or cupy()")
        array = self.array_at(self.address(mapping))
        cnp.set_array_base(<cnp.ndarray>array, self)
        return array

    cdef array_at(self, uintptr_t address):
        cdef cnp.npy_intp shape[MAX_DIMENSIONS]
        cdef cnp.npy_intp strides[MAX_DIMENSIONS]
        cdef int i, ndim = len(self.shape)
        for i in range(ndim):
            shape[i] = self.shape[i]
            if self.explicit_strides is not None:
                strides[i] = self.explicit_strides[i]
        Py_INCREF(self.dtype)
        return new_array(
            self.dtype, ndim, shape, NULL if self.explicit_strides is None else strides, <void*>address,
            0 if self.readonly else cnp.NPY_ARRAY_WRITEABLE,
        )

    def __getbuffer__(self, Py_buffer* exported, int flags):
        cdef Py_buffer filled
        if self.reference.expose(self.readonly).device >= 0:
            raise BufferError("a device buffer has no bytes on the host: use copy_to_host()")
        PyObject_GetBuffer(self.viewed().as_numpy(), &filled, flags)
        Py_XDECREF(<PyObject*>exported.obj)
        memcpy(exported, &filled, sizeof(Py_buffer))

    # numpy works out the layout of an alias on an array over no memory. None of these calls reads an element,
    # and the array never reaches a Python frame, where a debugger would print it.

    def _indexed(self, tuple basic_index):
        return self.alias(self.array_at(PHANTOM)[basic_index])

    def _reinterpreted(self, dtype, shape):
        array = self.array_at(PHANTOM)
        if dtype is not None:
            dtype = look_up_dtype(dtype)[0]
            if dtype.itemsize != self.itemsize and shape is not None and self.explicit_strides is None:
                array = array.reshape(-1)
            array = array.view(dtype)
        return self.alias(array if shape is None else array.reshape(checked_shape(shape), copy=False))

    cdef BaseBuffer alias(self, layout):
        cdef int64_t moved = <int64_t><uintptr_t>cnp.PyArray_DATA(<cnp.ndarray?>layout) - PHANTOM
        return make_buffer(
            self.reference, layout.shape, layout.dtype, self.offset + moved, layout.strides, self.readonly
        )

    cdef tuple describe(self):
        if self.offset or self.readonly or self.explicit_strides is not None:
            return self.shape, self.wire_dtype, self.offset, self.explicit_strides, self.readonly
        return self.shape, self.wire_dtype


cdef BaseBuffer new_buffer(shape, dtype):
    cdef BaseBuffer buffer = <BaseBuffer>new_instance(buffer_class, ())
    cdef tuple found = look_up_dtype(dtype)
    buffer.shape = checked_shape(shape)
    if found[2] is not None:  # a subarray dtype adds dimensions, as in numpy
        buffer.shape += found[2]
        found = look_up_dtype(found[0].base)
    buffer.dtype, buffer.wire_dtype, buffer.itemsize = found[0], found[1], (<cnp.dtype>found[0]).itemsize
    buffer.nbytes = bytes_in(buffer.shape, buffer.itemsize)
    return buffer


cpdef BaseBuffer make_buffer(
    Reference reference, shape, dtype, int64_t offset=0, tuple strides=None, bint readonly=False
):
    """A buffer over part of a block. Raises ValueError if any element would lie outside it."""
    cdef BaseBuffer buffer = new_buffer(shape, dtype)
    buffer.reference, buffer.offset, buffer.readonly = reference, offset if buffer.nbytes else 0, readonly
    if not buffer.nbytes:
        return buffer
    if strides is None and reference.error is None and reference.covers(offset, buffer.nbytes):
        return buffer
    low, high = offset, <object>offset + buffer.nbytes
    if strides is not None:
        if len(strides) != len(buffer.shape):
            raise ValueError(f"strides {strides} do not fit shape {buffer.shape}")
        high = <object>offset + buffer.itemsize
        for extent, stride, packed in zip(buffer.shape, strides, buffer.strides):
            low += min(0, (extent - 1) * stride)
            high += max(0, (extent - 1) * stride)
            if extent > 1 and stride != packed:
                buffer.explicit_strides = strides
    if reference.error is None and (low < 0 or high > reference.extent()):
        raise ValueError(f"a view of bytes {low} to {high} reaches outside its buffer")
    return buffer


def reference_of(BaseBuffer buffer not None):
    return buffer.reference


def offset_of(BaseBuffer buffer not None):
    """Of its first element, in its block."""
    return buffer.offset


def address_of(BaseBuffer buffer not None):
    """As `ptr`, for ipcmem's own use: the address does not go beyond torch."""
    return buffer.address(buffer.reference.expose(buffer.readonly))


# numpy's own constructor would take a tenth of a small array's hop.
cdef copy_as_array(const char* data, size_t size, tuple shape, wire_dtype, offset, strides, bint readonly):
    cdef cnp.dtype dtype = look_up_dtype(wire_dtype)[0]
    cdef cnp.npy_intp extents[MAX_DIMENSIONS]
    if strides is not None or offset or <size_t>bytes_in(shape, dtype.itemsize) != size:
        array = cnp.ndarray(shape, dtype, PyByteArray_FromStringAndSize(data, size), offset, strides)
    else:
        for i in range(len(shape)):
            extents[i] = shape[i]
        Py_INCREF(dtype)
        array = new_array(dtype, len(shape), extents, NULL, NULL, 0)
        memcpy(cnp.PyArray_DATA(array), data, size)
    if readonly:
        cnp.PyArray_CLEARFLAGS(array, cnp.NPY_ARRAY_WRITEABLE)
    return array


cdef int load_torch() except -1:
    global torch, tensor_type, torch_exchange
    if torch is None:
        module = libraries.load("torch")
        torch_exchange, tensor_type, torch = exchange_of(module.Tensor), module.Tensor, module
    return 0


# It does not wait for the sender's GPU work, so that the tensor is made while the GPU is busy. The caller must.
cdef unfinished_tensor(BaseBuffer buffer):
    global torch_has_cuda
    cdef void* made
    cdef tuple recipe = torch_recipes.get(buffer.dtype)
    if recipe is None:
        load_torch()
        recipe = torch_recipes[buffer.dtype] = interop_torch.recipe(buffer.dtype)
    if buffer.explicit_strides is not None:
        for extent, stride in zip(buffer.shape, buffer.explicit_strides):
            if extent > 1 and stride < 0:
                raise ValueError(f"torch cannot view negative strides {buffer.strides}: copy the buffer first")
    cdef Mapping mapping = buffer.reference.map(buffer.readonly, True)
    cdef int device_type = DLPACK_CPU if mapping.device < 0 else DLPACK_CUDA, device = max(mapping.device, 0)
    if not torch_exchange or (mapping.device >= 0 and not torch_has_cuda):
        tensor = torch.from_dlpack(capsule.pack(buffer, buffer.address(mapping), (device_type, device), recipe[0]))
        torch_has_cuda |= mapping.device >= 0
    elif torch_exchange.adopt(
        manage(
            buffer, buffer.address(mapping), device_type, device, recipe[0], buffer.itemsize, buffer.shape,
            buffer.explicit_strides,
        ),
        &made,
    ):
        raise_current_error()
    else:
        tensor = <object>made
        Py_XDECREF(<PyObject*>made)
    return tensor if recipe[1] is None else tensor.view(recipe[1])


cpdef tensor_of(BaseBuffer buffer):
    """As `torch()`, but a value's stays one."""
    tensor = unfinished_tensor(buffer)
    buffer.reference.expose(buffer.readonly)
    return tensor
