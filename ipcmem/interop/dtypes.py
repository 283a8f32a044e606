"""Every way to name a dtype, and the DLPack code of each."""

import functools
from typing import Any, TypeAlias

import numpy as np

DType: TypeAlias = np.dtype[Any]

_DLPACK_KINDS = {"i": 0, "u": 1, "f": 2, "c": 5, "b": 6}
_DLPACK_EXTRAS = {
    "bfloat16": 4,
    "float8_e3m4": 7,
    "float8_e4m3": 8,
    "float8_e4m3b11fnuz": 9,
    "float8_e4m3fn": 10,
    "float8_e4m3fnuz": 11,
    "float8_e5m2": 12,
    "float8_e5m2fnuz": 13,
    "float8_e8m0fnu": 14,
}


def is_extra(dtype: DType) -> bool:
    """Whether it is one of ml_dtypes' types, which numpy's type strings cannot describe."""
    return bool(dtype.type.__module__ == "ml_dtypes")


def _parse(spec: Any) -> DType:
    if spec is None:
        raise TypeError("numpy would read None as float64")
    if type(spec).__module__ == "torch":
        spec = str(spec).removeprefix("torch.")
    try:
        dtype: DType = np.dtype(spec)
    except TypeError:
        import ml_dtypes  # noqa: F401  (importing it teaches numpy the names)

        dtype = np.dtype(spec)
    return dtype


def resolve(spec: Any) -> tuple[DType, str | DType, tuple[int, ...] | None]:
    """The dtype, its shortest form in a pickle, and its own shape if it has one."""
    try:
        dtype = _parse(spec)
    except (TypeError, ValueError, SyntaxError) as error:
        raise TypeError(f'dtype {spec!r} is not understood: name it like "float32" ({error})') from None
    if dtype.hasobject:
        raise TypeError(f"dtype {dtype} holds pointers to Python objects, which another process cannot follow")
    if not dtype.itemsize:
        raise TypeError(f'dtype {spec!r} has no size: give it one, like "S16"')
    wire: str | DType = dtype
    if dtype.metadata is None:
        if is_extra(dtype):
            wire = dtype.name if dtype.isnative else dtype
        elif np.dtype(dtype.str) == dtype and dtype.type.__module__ == "numpy":
            wire = dtype.str
    return dtype, wire, dtype.shape or None


@functools.cache
def of_torch(dtype: Any) -> DType | None:
    try:
        return resolve(dtype)[0]
    except TypeError:
        return None


@functools.cache
def to_dlpack(dtype: DType) -> int:
    code = _DLPACK_EXTRAS.get(dtype.name) if is_extra(dtype) else _DLPACK_KINDS.get(dtype.kind)
    if code is None or not dtype.isnative or dtype.char in "gG":
        raise BufferError(f"DLPack has no type for dtype {dtype}: use view() to pass the bytes as another")
    return code


def from_dlpack(code: int, bits: int, lanes: int) -> DType:
    names = [name for name, extra in _DLPACK_EXTRAS.items() if extra == code]
    names += [f"{kind}{bits // 8}" for kind, plain in _DLPACK_KINDS.items() if plain == code]
    if not names or lanes != 1 or bits % 8:
        raise TypeError(f"DLPack type {code} with {bits} bits and {lanes} lane(s) has no numpy dtype")
    return resolve(names[0])[0]
