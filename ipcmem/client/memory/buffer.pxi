# A typed, strided window on a block: the native half of `Buffer`.

cdef extern from *:
    """
    #define new_array(descr, ndim, shape, strides, data, flags) \\
        PyArray_NewFromDescr(&PyArray_Type, (PyArray_Descr *)(descr), ndim, shape, strides, data, flags, NULL)
    #define set_base(array, base) PyArray_SetBaseObject((PyArrayObject *)(array), base)
    #define new_instance(type) ((PyTypeObject *)(type))->tp_new((PyTypeObject *)(type), __pyx_empty_args, NULL)
    static PyObject *__pyx_empty_args;
    """
    object new_array(object, int, cnp.npy_intp*, cnp.npy_intp*, void*, int)
    int set_base(object, object) except -1
    object new_instance(type)
    PyObject* empty_args "__pyx_empty_args"
    bint multiply_overflows "__builtin_mul_overflow"(int64_t, int64_t, int64_t*)

cdef enum:
    MAX_DIMENSIONS = 64

cdef tuple no_args = ()
empty_args = <PyObject*>no_args

# From any way to name a dtype, to the dtype and its shortest form in a pickle.
cdef dict known_dtypes = {}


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


cdef int64_t bytes_in(tuple shape, int64_t itemsize) except -1:
    cdef int64_t extent, size = itemsize
    cdef int overflow
    cdef bint empty = False
    if len(shape) > MAX_DIMENSIONS:
        raise ValueError(f"shape has {len(shape)} dimensions, and the limit is {MAX_DIMENSIONS}")
    for item in shape:
        extent = PyLong_AsLongLongAndOverflow(item, &overflow)
        if extent < 0 and overflow <= 0:
            raise ValueError(f"shape {shape} has a negative dimension")
        if extent == 0:
            empty = True
        elif overflow or multiply_overflows(size, extent, &size):
            raise ValueError(f"shape {shape} is too large for any array")
    return 0 if empty else size


@cython.no_gc
cdef class Buffer:
    cdef readonly Reference _reference
    cdef readonly tuple shape
    cdef readonly cnp.dtype dtype
    cdef readonly int64_t nbytes
    cdef readonly bint readonly
    cdef readonly int64_t _offset
    cdef tuple explicit_strides  # None for C order
    cdef object wire_dtype
    cdef object __weakref__

    def __init__(self, *args, **kwargs):
        raise TypeError("a Buffer comes from a pool: use pool.empty(), pool.zeros() or pool.copy_from()")

    @property
    def ndim(self):
        return len(self.shape)

    @property
    def size(self):
        return self.nbytes // self.dtype.itemsize

    @property
    def itemsize(self):
        return self.dtype.itemsize

    @property
    def strides(self):
        cdef int64_t stride = self.dtype.itemsize if self.nbytes else 0
        if self.explicit_strides is not None:
            return self.explicit_strides
        strides = []
        for extent in reversed(self.shape):
            strides.append(stride)
            stride *= extent
        return tuple(reversed(strides))

    @property
    def pool(self):
        return pools.pool_by_id(self._reference.session, self._reference.place[0])

    @property
    def _contiguous(self):
        return self.explicit_strides is None

    @property
    def ptr(self):
        """The address of the first element, on the GPU for a device buffer. Valid while the buffer lives."""
        cdef Mapping mapping = self._reference.expose(self.readonly)
        if mapping.device_address or mapping.pinnable:
            self._reference.note_beyond_torch()
        return self.address(mapping)

    @property
    def _address(self):
        """For ipcmem's own use."""
        return self.address(self._reference.expose(self.readonly))

    cdef inline uintptr_t address(self, Mapping mapping) noexcept:
        return mapping.address + self._reference.block().offset + self._offset

    def numpy(self):
        """The bytes of a host or pinned buffer as a numpy array, without a copy."""
        return self.viewed().as_numpy()

    def torch(self):
        """The bytes as a torch tensor, without a copy."""
        return self.viewed()._tensor()

    # A view that the program takes of a buffer is shared, also where `buffer_of` found the buffer under a value.
    cdef inline Buffer viewed(self):
        if not self._reference.is_value:
            return self
        return make_buffer(
            self._reference.shared_twin(), self.shape, self.dtype, self._offset, self.explicit_strides, self.readonly
        )

    def _for_a_view(self):
        return self.viewed()

    cpdef _tensor(self):
        tensor = unfinished_tensor(self)
        self._reference.expose(self.readonly)
        return tensor

    cdef as_numpy(self):
        cdef Mapping mapping = self._reference.expose(self.readonly)
        if mapping.device >= 0:
            raise TypeError("numpy cannot view a device buffer: use copy_to_host(), torch() or cupy()")
        array = self.array_at(self.address(mapping))
        Py_INCREF(self)
        set_base(array, self)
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
        if self._reference.expose(self.readonly).device >= 0:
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
            if dtype.itemsize != self.dtype.itemsize and shape is not None and self.explicit_strides is None:
                array = array.reshape(-1)
            array = array.view(dtype)
        return self.alias(array if shape is None else array.reshape(checked_shape(shape), copy=False))

    cdef Buffer alias(self, cnp.ndarray array):
        cdef int64_t moved = <int64_t><uintptr_t>cnp.PyArray_DATA(array) - PHANTOM
        layout = <object>array
        return make_buffer(
            self._reference, layout.shape, layout.dtype, self._offset + moved, layout.strides, self.readonly
        )

    cdef tuple describe(self):
        if self._offset or self.readonly or self.explicit_strides is not None:
            return self.shape, self.wire_dtype, self._offset, self.explicit_strides, self.readonly
        return self.shape, self.wire_dtype

cdef int64_t PHANTOM = bit(46)


cdef Buffer new_buffer(shape, dtype):
    cdef Buffer buffer = <Buffer>new_instance(buffer_type)
    cdef tuple found = look_up_dtype(dtype)
    buffer.shape = checked_shape(shape)
    if found[2] is not None:  # a subarray dtype adds dimensions, as in numpy
        buffer.shape += found[2]
        found = look_up_dtype(found[0].base)
    buffer.dtype, buffer.wire_dtype = <cnp.dtype>found[0], found[1]
    buffer.nbytes = bytes_in(buffer.shape, buffer.dtype.itemsize)
    return buffer


cdef inline bint is_inside(Reference reference, int64_t offset, int64_t size) noexcept:
    return offset >= 0 and <uint64_t>offset + <uint64_t>size <= reference.extent()


cpdef Buffer make_buffer(Reference reference, shape, dtype, int64_t offset=0, tuple strides=None, bint readonly=False):
    """A buffer over part of a block. Raises ValueError if any element would lie outside it."""
    cdef Buffer buffer = new_buffer(shape, dtype)
    buffer._reference, buffer._offset, buffer.readonly = reference, offset if buffer.nbytes else 0, readonly
    if not buffer.nbytes:
        return buffer
    if strides is None and reference.error is None and is_inside(reference, offset, buffer.nbytes):
        return buffer
    low, high = offset, <object>offset + buffer.nbytes
    if strides is not None:
        if len(strides) != len(buffer.shape):
            raise ValueError(f"strides {strides} do not fit shape {buffer.shape}")
        high = <object>offset + buffer.dtype.itemsize
        for extent, stride, packed in zip(buffer.shape, strides, buffer.strides):
            low += min(0, (extent - 1) * stride)
            high += max(0, (extent - 1) * stride)
            if extent > 1 and stride != packed:
                buffer.explicit_strides = strides
    if reference.error is None and (low < 0 or high > reference.extent()):
        raise ValueError(f"a view of bytes {low} to {high} reaches outside its buffer")
    return buffer
