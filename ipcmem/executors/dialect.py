"""How tasks and results are pickled, so that they mean what they do with the standard library."""

from typing import Any

from ipcmem.client.objects.parcel import MultiprocessingPickler
from ipcmem.client.references.reference import locate
from ipcmem.interop.libraries import is_instance
from ipcmem.interop.torch import is_strided


class Dialect:
    """A parcel in any dialect gives each numpy array a copy of its own, even one that views a `Buffer`."""

    pickler: type = MultiprocessingPickler

    def diverts(self, array: Any) -> bool:
        """Whether it goes to `reduce`, and not the parcel's way. What is in torch's shared memory stays there."""
        if is_instance(array, "torch", "Tensor"):
            return array.is_cpu and is_strided(array) and _is_shared_by_torch(array.untyped_storage())
        if is_instance(array, "torch", "TypedStorage"):
            return _is_shared_by_torch(array._untyped_storage)
        return is_instance(array, "torch", "UntypedStorage") and _is_shared_by_torch(array)

    def reduce(self, array: Any) -> Any:
        """NotImplemented leaves it to the pickler's table."""
        return NotImplemented


def _is_shared_by_torch(storage: Any) -> bool:
    return storage.device.type == "cpu" and storage.is_shared() and locate(storage.data_ptr()) is None
