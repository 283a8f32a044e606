"""DLPack capsules, legacy and versioned (1.1), in both directions."""

from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_IsValid
from cpython.ref cimport Py_INCREF, PyObject
from libc.stdlib cimport calloc, free

cdef extern from *:
    """
    #if PY_VERSION_HEX < 0x030D0000
    #define Py_IsFinalizing _Py_IsFinalizing
    #endif
    /* A consumer may call its deleter on any thread, with or without the GIL, and even after Python has ended. */
    static void release_owner(void *owner) {
        if (Py_IsInitialized() && !Py_IsFinalizing()) {
            PyGILState_STATE state = PyGILState_Ensure();
            Py_DECREF((PyObject *)owner);
            PyGILState_Release(state);
        }
    }
    """
    void release_owner(void*) nogil
    bint capsule_is "PyCapsule_IsValid"(PyObject*, const char*)
    void* capsule_pointer "PyCapsule_GetPointer"(PyObject*, const char*)
    object new_capsule "PyCapsule_New"(void*, const char*, void (*)(PyObject*) noexcept)

cdef enum:
    READ_ONLY = 1
    IS_COPIED = 2
    KNOWN_MINOR = 3  # the last version whose exchange table has no more than our `Exchange`

cdef void delete_legacy(Legacy* managed) noexcept nogil:
    release_owner(managed.owner)
    free(managed)


cdef void delete_versioned(Versioned* managed) noexcept nogil:
    release_owner(managed.owner)
    free(managed)


# A consumer renames the capsule when it takes over the deleter.
cdef void delete_unused(PyObject* capsule) noexcept:
    if capsule_is(capsule, "dltensor"):
        delete_legacy(<Legacy*>capsule_pointer(capsule, "dltensor"))
    elif capsule_is(capsule, "dltensor_versioned"):
        delete_versioned(<Versioned*>capsule_pointer(capsule, "dltensor_versioned"))


# NULL unless the class offers a table of a version that we know.
cdef Exchange* exchange_of(cls) except? NULL:
    capsule = getattr(cls, "__dlpack_c_exchange_api__", None)
    if not PyCapsule_IsValid(capsule, "dlpack_exchange_api"):
        return NULL
    cdef Exchange* exchange = <Exchange*>PyCapsule_GetPointer(capsule, "dlpack_exchange_api")
    return exchange if exchange.major == 1 and exchange.adopt and exchange.describe else NULL


cdef Exchange original, watched
cdef object on_export = None


cdef int note_and_export(void* array, Versioned** exported) except -1:
    on_export(<object>array)
    return -(original.export(array, exported) != 0)


def watch_exchange(cls, note):
    """Gives one class a table whose exports call `note` with the array first."""
    global original, watched, on_export
    cdef Exchange* exchange = exchange_of(cls)
    if not exchange or not exchange.export:
        return
    original, watched, on_export = exchange[0], exchange[0], note
    watched.minor = min(watched.minor, <uint32_t>KNOWN_MINOR)
    (<void**>&watched.export)[0] = <void*>note_and_export
    cls.__dlpack_c_exchange_api__ = new_capsule(&watched, "dlpack_exchange_api", NULL)


# A tensor that keeps `owner` alive until its deleter is called. `strides` are in bytes, or None for C order.
cdef Versioned* manage(
    owner, uintptr_t address, int device_type, int device, uint8_t code, int64_t itemsize, tuple shape, tuple strides
) except NULL:
    cdef int64_t packed = 1
    cdef int i, ndim = len(shape)
    cdef Tensor tensor = Tensor(<void*>address, device_type, device, ndim, code, itemsize * 8, 1, NULL, NULL, 0)
    for i in range(0 if strides is None else ndim):
        if shape[i] > 1 and <int64_t>strides[i] % itemsize:
            raise BufferError(f"DLPack cannot describe strides {strides}, which split {itemsize}-byte elements")
    cdef Versioned* managed = <Versioned*>calloc(1, sizeof(Versioned) + 2 * ndim * sizeof(int64_t))
    if not managed:
        raise MemoryError
    tensor.shape = <int64_t*>(managed + 1)
    tensor.strides = tensor.shape + ndim
    for i in reversed(range(ndim)):
        tensor.shape[i] = shape[i]
        tensor.strides[i] = packed if strides is None or tensor.shape[i] == 1 else <int64_t>strides[i] // itemsize
        packed *= max(tensor.shape[i], 1)
    Py_INCREF(owner)
    managed[0] = Versioned(1, 1, <void*>owner, delete_versioned, 0, tensor)
    return managed


def pack(buffer, uintptr_t address, tuple device, uint8_t code, bint versioned=False, bint copied=False):
    """A capsule that keeps `buffer` alive and has its layout."""
    cdef uint64_t flags = (READ_ONLY if buffer.readonly else 0) | (IS_COPIED if copied else 0)
    strides = buffer.strides if buffer.nbytes else None
    cdef Versioned* managed = manage(
        buffer, address, device[0], device[1], code, buffer.dtype.itemsize, buffer.shape, strides
    )
    cdef Tensor tensor = managed.tensor
    if versioned:
        managed.flags = flags
        return new_capsule(managed, "dltensor_versioned", delete_unused)
    (<Legacy*>managed)[0] = Legacy(tensor, <void*>buffer, delete_legacy)
    return new_capsule(managed, "dltensor", delete_unused)


def peek(capsule):
    """Reads a capsule and leaves it unconsumed, so the bytes live for as long as it does.

    Returns the address, the device, the type, the shape, and the strides in elements or None.
    """
    cdef Tensor* tensor
    cdef Versioned* managed
    if PyCapsule_IsValid(capsule, "dltensor_versioned"):
        managed = <Versioned*>PyCapsule_GetPointer(capsule, "dltensor_versioned")
        if managed.major != 1:
            raise BufferError(f"DLPack version {managed.major}.{managed.minor} is not supported")
        tensor = &managed.tensor
    else:
        tensor = &(<Legacy*>PyCapsule_GetPointer(capsule, "dltensor")).tensor
    return (
        <uintptr_t>tensor.data + tensor.byte_offset,
        (tensor.device_type, tensor.device_id),
        (tensor.code, tensor.bits, tensor.lanes),
        tuple([tensor.shape[i] for i in range(tensor.ndim)]),
        tuple([tensor.strides[i] for i in range(tensor.ndim)]) if tensor.strides else None,
    )
