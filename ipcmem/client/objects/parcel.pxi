# Any object, split into a pickle and the arrays in it. Arrays that live in a pool are found here; the Python
# side copies the others, and knows torch and CuPy.
#
# A part is (kind, source, shape, dtype, offset, strides, readonly, storage). Its source is a place in the list
# of references, or a bytearray that rides in the message.
#
# Setting up a pickler costs more than the rest of a hop, so the usual table of parts, and a flat dict of
# scalars and arrays, go through marshal. A pickle's first byte tells the two apart.

cdef extern from "marshal.h":
    object PyMarshal_ReadObjectFromString(const char*, Py_ssize_t)
    bytes PyMarshal_WriteObjectToString(object, int)

from io import BytesIO
from pickle import Pickler, Unpickler, dumps, loads

cpdef enum Part:
    PLAIN = 0  # not a part: pickled as usual
    SPECIAL = 1  # not a part, but the Python side reduces it
    BUFFER = 2
    NUMPY = 3
    TORCH = 4
    CUPY = 5
    REFERENCE = 6

cdef enum:
    INLINE_LIMIT = 4096
    MARSHAL_VERSION = 2  # the same in every Python 3, and without the cost of tracking references
    PICKLE_MARK = 0x80

INLINE_BYTES = INLINE_LIMIT

cdef dict kinds = {}  # by type
cdef object arrays = None  # the Python side


def install_arrays(module):
    global arrays
    arrays = module


cdef inline int kind_of_type(type cls) except -1:
    kind = kinds.get(cls)
    if kind is None:
        if len(kinds) > 4096:
            kinds.clear()  # it keeps classes alive
        kind = kinds[cls] = int(arrays.classify(cls))
    return kind


cdef inline bint is_scalar(obj) noexcept:
    cdef type cls = type(obj)
    return cls is str or cls is int or cls is float or cls is bool or obj is None


cpdef list read_table(bytes table):
    return parts_at(table, len(table))


cdef list parts_at(const char* data, Py_ssize_t size):
    if not size:
        return []
    return loads(data[:size]) if <uint8_t>data[0] == PICKLE_MARK else PyMarshal_ReadObjectFromString(data, size)


class _Pickler(Pickler):
    __slots__ = ("parcel",)

    def persistent_id(self, obj):
        cdef type cls = type(obj)
        if is_scalar(obj) or cls is dict or cls is list or cls is tuple:
            return None
        cdef int kind = kind_of_type(cls)
        return None if kind <= SPECIAL else (<Parcel>self.parcel).add(obj, kind)

    def reducer_override(self, obj):
        cdef int kind = kind_of_type(type(obj))
        return arrays.reduce_special(obj) if kind == SPECIAL or kind == TORCH else NotImplemented


class _Unpickler(Unpickler):
    __slots__ = ("parts",)

    def persistent_load(self, index):
        return (<list>self.parts)[index]


@cython.final
cdef class Parcel:
    """Pickles the object at once. Before it can travel, `place` must be called for each of `private`."""

    cdef Session session
    cdef readonly bytes body  # empty if the object is itself the only part
    cdef readonly list references
    cdef readonly list private  # (index, kind, layout) of the arrays that are not in a pool
    cdef list parts
    cdef dict seen  # by id: the object, so that its id stays its own, and its index
    cdef dict places  # of the references

    def __cinit__(self, Session session, obj):
        cdef int kind = kind_of_type(type(obj))
        self.session, self.references, self.parts, self.body = session, [], [], b""
        if kind > SPECIAL and self.add_part(obj, kind) is not None:
            return
        self.seen = {}
        if type(obj) is dict and self.add_flat(obj):
            return
        file = BytesIO()
        pickler = _Pickler(file, 5)
        pickler.parcel = self
        pickler.dump(obj)
        self.body, self.seen = file.getvalue(), None

    # In the flat form, a tuple stands for a part.
    cdef bint add_flat(self, dict items) except -1:
        cdef int kind
        cdef dict flat = items.copy()
        for key, value in flat.items():
            if not is_scalar(key):
                return False
            if not is_scalar(value):
                kind = kind_of_type(type(value))
                index = self.add(value, kind) if kind > SPECIAL else None
                if index is None:
                    return False
                flat[key] = (index,)
        self.body, self.seen = PyMarshal_WriteObjectToString(flat, MARSHAL_VERSION), None
        return True

    cdef add(self, obj, int kind):
        known = self.seen.get(<uintptr_t><void*>obj)
        if known is None:
            known = self.seen[<uintptr_t><void*>obj] = obj, self.add_part(obj, kind)
        return (<tuple>known)[1]

    # Returns the part's index, or None to leave the object to pickle.
    cdef add_part(self, obj, int kind):
        cdef Reference reference
        if kind == BUFFER or kind == REFERENCE:
            reference = (<Buffer>obj)._reference if kind == BUFFER else <Reference>obj
            if reference.session is not self.session or reference.error is not None:
                return None
            if kind == BUFFER:
                part = self.part_of(BUFFER, <Buffer>obj, None)
            else:
                part = kind, self.place_of(reference)
        elif kind == NUMPY:
            if obj.dtype.hasobject or not cnp.PyArray_ITEMSIZE(obj):
                return None
            part = self.find_in_pool(
                NUMPY, <uintptr_t>cnp.PyArray_DATA(obj), obj.shape, (<cnp.ndarray>obj).descr,
                None if cnp.PyArray_IS_C_CONTIGUOUS(obj) else obj.strides, not cnp.PyArray_ISWRITEABLE(obj),
            )
        else:
            obj = arrays.layout_of(obj, kind)
            if obj is None:
                return None
            part = self.find_in_pool(kind, obj.address, obj.shape, obj.dtype, obj.strides, False)
        if part is None:
            if self.private is None:
                self.private = []
            self.private.append((len(self.parts), kind, obj))
        self.parts.append(part)
        return len(self.parts) - 1

    cdef tuple find_in_pool(self, int kind, uintptr_t address, shape, dtype, strides, bint readonly):
        cdef tuple found = locate(address)
        if found is None or (<Reference>found[0]).session is not self.session:
            return None
        return self.part_of(kind, make_buffer(found[0], shape, dtype, found[1], strides, readonly or found[2]), None)

    cdef tuple part_of(self, int kind, Buffer buffer, storage):
        return (
            kind, self.place_of(buffer._reference), buffer.shape, buffer.wire_dtype, buffer._offset, buffer.explicit_strides,
            buffer.readonly, storage,
        )

    cdef Py_ssize_t place_of(self, Reference reference) except -1:
        if not self.references:
            self.references.append(reference)
        if reference is self.references[0]:
            return 0
        if self.places is None:
            self.places = {}
        place = self.places.setdefault(reference, len(self.references))
        if place == len(self.references):
            self.references.append(reference)
        return place

    def place(self, Py_ssize_t index, int kind, source, shape, dtype, offset, strides, storage):
        """Says where a private array's copy is: in a reference's block, or in a bytearray."""
        if isinstance(source, Reference):
            self.parts[index] = self.part_of(kind, make_buffer(source, shape, dtype, offset, strides), storage)
        else:
            self.parts[index] = kind, source, shape, look_up_dtype(dtype)[1], offset, strides, False, None

    cpdef bint place_inline(self) except -1:
        """Deals with the commonest private array, a lone small one. Returns whether none is left."""
        if self.private is not None and len(self.private) == 1:
            index, kind, array = self.private[0]
            if kind == NUMPY and cnp.PyArray_NBYTES(array) <= INLINE_LIMIT and cnp.PyArray_IS_C_CONTIGUOUS(array):
                data = PyByteArray_FromStringAndSize(cnp.PyArray_BYTES(array), cnp.PyArray_NBYTES(array))
                self.parts[index] = kind, data, array.shape, look_up_dtype(array.dtype)[1], 0, None, False, None
                self.private = None
        return self.private is None

    cpdef bytes table(self):
        self.private = None
        for part in self.parts:
            if (<tuple>part)[0] != REFERENCE and type((<tuple>part)[3]) is not str:
                return dumps(self.parts, 5)
        return PyMarshal_WriteObjectToString(self.parts, MARSHAL_VERSION) if self.parts else b""


cpdef unpack(list parts, bytes body, list references, bint readonly):
    """The object that a parcel held. Arrays wait here for their sender's GPU work; buffers do not."""
    cdef tuple part
    cdef int kind
    cdef list built = []
    cdef dict storages = None
    for part in parts:
        kind, source = part[0], part[1]
        if kind == REFERENCE:
            built.append(references[source])
        elif type(source) is not int:
            array = cnp.ndarray(part[2], look_up_dtype(part[3])[0], bytearray(source), part[4], part[5])
            if kind == NUMPY and readonly:
                cnp.PyArray_CLEARFLAGS(array, cnp.NPY_ARRAY_WRITEABLE)
            built.append(array if kind == NUMPY else arrays.inline_tensor(array))
        else:
            buffer = make_buffer(references[source], part[2], part[3], part[4], part[5], readonly or part[6])
            if kind == BUFFER or kind == NUMPY:
                built.append(buffer if kind == BUFFER else buffer.as_numpy())
            else:
                storages = {} if storages is None else storages
                built.append(arrays.build(kind, buffer, part[7], storages))
    if not body:
        return built[0]
    if body[0] != PICKLE_MARK:
        flat = PyMarshal_ReadObjectFromString(body, len(body))
        for key, value in (<dict?>flat).items():
            if type(value) is tuple:
                flat[key] = built[value[0]]
        return flat
    if not built:
        return loads(body)
    unpickler = _Unpickler(BytesIO(body))
    unpickler.parts = built
    return unpickler.load()
