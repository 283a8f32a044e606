"""numpy arrays."""

from typing import Any

import numpy as np
import numpy.typing as npt

from ipcmem.interop.strided import Strided


def describe(array: npt.NDArray[Any]) -> Strided:
    return Strided(array, array.__array_interface__["data"][0], array.shape, array.strides, array.dtype)


def reduce_subclass(array: npt.NDArray[Any]) -> Any:
    """A memmap's copy maps no file, as numpy's own operations on one also decide."""
    return _as_subclass, (array.view(np.ndarray), type(array))


def reduce_masked(array: Any) -> Any:
    """numpy's own way would put the data and the mask into the pickle."""
    return _restore_masked, (array.data, np.ma.getmaskarray(array), array.hardmask, array._fill_value)


def _restore_masked(data: Any, mask: Any, hard: bool, fill_value: Any) -> Any:
    return np.ma.MaskedArray(data, mask, fill_value=fill_value, hard_mask=hard)


def _as_subclass(array: npt.NDArray[Any], cls: type) -> Any:
    return array.view(cls)
