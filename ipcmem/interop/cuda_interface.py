"""Arrays that have the CUDA array interface, such as Numba's."""

from typing import Any

from ipcmem.interop import dtypes
from ipcmem.interop.strided import Strided, packed_strides
from ipcmem.system import driver


def describe(array: Any, interface: dict[str, Any]) -> Strided:
    if interface.get("mask") is not None:
        raise TypeError("cannot copy a masked array: a buffer has no mask")
    fields = interface.get("descr") if interface["typestr"][1] == "V" else None
    dtype = dtypes.resolve(fields if fields and fields[0][0] else interface["typestr"])[0]
    address, shape = int(interface["data"][0] or 0), tuple(interface["shape"])
    strides = tuple(interface.get("strides") or packed_strides(shape, dtype.itemsize))
    device = driver.current_device()
    if address:
        with driver.context(device):
            which = driver.api().CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
            device = int(driver.call("cuPointerGetAttribute", which, address))
    return Strided(array, address, shape, strides, dtype, device, interface.get("stream"))
