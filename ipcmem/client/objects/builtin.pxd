# Objects of Python's own types, for which a pickler needs none of our hooks. Those cost as much again as the pickling.

from cpython.ref cimport PyObject
from libc.stdint cimport uintptr_t

cdef extern from "Python.h":
    bint is_exactly "Py_IS_TYPE"(PyObject*, void*)
    Py_ssize_t count_references "Py_REFCNT"(PyObject*)
    PyObject** items_of "PySequence_Fast_ITEMS"(PyObject*)
    Py_ssize_t length_of "PySequence_Fast_GET_SIZE"(PyObject*)
    bint next_item "PyDict_Next"(PyObject*, Py_ssize_t*, PyObject**, PyObject**)
    bint is_tracked "PyObject_GC_IsTracked"(PyObject*)
    char PyBool_Type, PyBytes_Type, PyDict_Type, PyFloat_Type, PyFunction_Type, PyList_Type, PyLong_Type
    char PyTuple_Type, PyUnicode_Type

cdef enum:
    LONGEST_SCALAR = 65536
    DEEPEST_BUILTIN = 64
    LONGEST_READ_AGAIN = 16  # rather than remembered

cdef inline bint is_scalar(obj) noexcept:
    cdef type cls = type(obj)
    return cls is int or cls is float or cls is bool or obj is None or (cls is str and len(<str>obj) < LONGEST_SCALAR)

cdef inline bint is_leaf(PyObject* obj) noexcept:
    return (
        is_exactly(obj, &PyUnicode_Type) or is_exactly(obj, &PyLong_Type) or is_exactly(obj, &PyFloat_Type)
        or is_exactly(obj, &PyBool_Type) or obj == <PyObject*>None or is_exactly(obj, &PyFunction_Type)
        or (is_exactly(obj, &PyBytes_Type) and len(<bytes>obj) < LONGEST_SCALAR)
    )

cdef inline bint is_flat(PyObject* obj, bint is_dict) noexcept:
    cdef Py_ssize_t i = 0
    cdef PyObject* key
    cdef PyObject* item
    while is_dict and next_item(obj, &i, &key, &item):
        if not (is_leaf(key) and is_leaf(item)):
            return False
    for i in range(0 if is_dict else length_of(obj)):
        if not is_leaf(items_of(obj)[i]):
            return False
    return True

# No Python code runs meanwhile, so nothing changes under the borrowed references.
cdef inline bint holds_only_builtins(PyObject* obj, set seen, int depth, bint tracked_only) except -1:
    cdef bint is_dict = is_exactly(obj, &PyDict_Type)
    cdef Py_ssize_t i = 0
    cdef PyObject* key
    cdef PyObject* item
    if is_leaf(obj) or (tracked_only and is_dict and not is_tracked(obj)):
        return True
    if depth == DEEPEST_BUILTIN or not (is_dict or is_exactly(obj, &PyList_Type) or is_exactly(obj, &PyTuple_Type)):
        return False
    if len(<object>obj) <= LONGEST_READ_AGAIN and is_flat(obj, is_dict):
        return True
    if count_references(obj) > 1:
        if <uintptr_t>obj in seen:
            return True
        seen.add(<uintptr_t>obj)
    while is_dict and next_item(obj, &i, &key, &item):
        if not holds_only_builtins(key, seen, depth + 1, tracked_only):
            return False
        if not holds_only_builtins(item, seen, depth + 1, tracked_only):
            return False
    for i in range(0 if is_dict else length_of(obj)):
        if not holds_only_builtins(items_of(obj)[i], seen, depth + 1, tracked_only):
            return False
    return True

# Whether it has nothing but scalars, text and functions, in lists, tuples and dicts.
cdef inline bint is_builtin(obj) except -1:
    return holds_only_builtins(<PyObject*>obj, set(), 0, False)
