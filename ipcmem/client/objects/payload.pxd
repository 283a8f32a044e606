# A parcel as bytes: a `Payload`, a table of the parts, the small arrays that ride along, and the body.
# Stored values have this form, so any change needs a new `protocol.FORMAT`.
#
# The body is a pickle. But setting up a pickler costs more than the rest of a hop, so a lone array has no body, and
# the usual table and a flat dict of scalars and arrays go through marshal. A pickle's first byte tells the two apart.

from libc.stdint cimport int64_t, uint64_t

cdef extern from "marshal.h":
    object PyMarshal_ReadObjectFromString(const char*, Py_ssize_t)
    bytes PyMarshal_WriteObjectToString(object, int)

# A row of the table is a tuple of these. The place is one in the parcel's list of references, or -1 for an array that
# rides along. The row of a value is longer than a `SHARED_ROW`.
cdef enum:
    KIND, PLACE, SHAPE, DTYPE, OFFSET, STRIDES, READONLY, STORAGE, SHARED_ROW

cdef enum:
    # The kinds.
    PLAIN = 0  # not a part: pickled as usual
    SPECIAL = 1  # not a part, but `arrays.reduce_special` reduces it
    BUFFER = 2
    REFERENCE = 3
    NUMPY = 4
    TORCH = 5
    CUPY = 6
    BYTES = 7  # a buffer that the pickler offered out of band

    # These go with a tensor's kind.
    KIND_BITS = 7
    REQUIRES_GRAD = 8
    PARAMETER = 16
    SHARED_STORAGE = 32  # with torch's meaning

    INLINE_LIMIT = 4096
    MARSHAL_VERSION = 2  # the same in every Python 3, and without the cost of tracking references
    PICKLE_MARK = 0x80
    PIECE_ALIGNMENT = 64  # of any element, and what Arrow likes
    ELEMENT_ALIGNMENT = 16  # of the arrays that ride along, since a reader may view them there

cdef struct Payload:
    uint64_t table_size
    uint64_t inline_size
    uint64_t body_size
    int64_t spilled  # the place of the block that has the small arrays and the body, or -1 if they follow the table


# Spares the usual item its empty lists.
cdef inline list appended(list items, item):
    if items is None:
        return [item]
    items.append(item)
    return items
