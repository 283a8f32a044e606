"""An array in shared memory."""

import numbers
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn

import numpy as np
import numpy.typing as npt

from ipcmem.client.gpu import own_streams
from ipcmem.client.memory import copying, interchange
from ipcmem.client.memory.base_buffer import BaseBuffer, make_buffer, offset_of, set_buffer_class
from ipcmem.client.memory.base_pool import info_of
from ipcmem.client.memory.handle import AllocationHandle
from ipcmem.client.memory.pool import Pool, pool_of
from ipcmem.client.references.reference import locate
from ipcmem.client.transport.limits import deadline
from ipcmem.errors import IpcMemError
from ipcmem.interop import cupy, foreign
from ipcmem.interop.libraries import is_instance
from ipcmem.interop.strided import Strided


class Buffer(BaseBuffer):
    """An array in a pool. Sending it sends a reference, never the bytes.

    It has no close(): like any array, it goes with the last reference to it or to a view of it, in any process.
    """

    __slots__ = ()
    __module__ = "ipcmem"

    @property
    def pool(self) -> Pool:
        return pool_of(self._reference)

    # Views. `numpy()`, `torch()` and `ptr` are native.

    def cupy(self) -> Any:
        """The bytes of a device or pinned buffer as a CuPy array, without a copy."""
        return cupy.view(copying.for_kernels(self._viewed()))

    def cuda_core(self) -> Any:
        """The bytes of a device or pinned buffer as a cuda.core Buffer, which `launch` takes as an argument."""
        from ipcmem.interop import cuda_core

        return cuda_core.view(copying.for_kernels(self._viewed()))

    def allocation_handle(self) -> AllocationHandle:
        """A descriptor, an offset and sizes, for code that maps the memory by itself."""
        return AllocationHandle(self)

    def copy_to_host(self) -> npt.NDArray[Any]:
        """A private numpy copy, made after this process's own GPU work on the buffer."""
        return copying.to_host(copying.source(self._reference.session, self))

    # Aliases: other windows on the same bytes, which keep them alive and travel as any buffer does.

    def __getitem__(self, index: Any) -> "Buffer":
        """Integers, slices, None and ..., as in numpy. A single element comes as a buffer of shape ()."""
        items = [_basic_index(item) for item in (index if isinstance(index, tuple) else (index,))]
        return self._indexed(tuple(items) if ... in items else (*items, ...))

    def view(self, dtype: Any = None, shape: int | Iterable[int] | None = None) -> "Buffer":
        """The same bytes with another dtype, another shape, or both. Raises ValueError if that needs a copy."""
        return self._reinterpreted(dtype, shape)

    def as_readonly(self) -> "Buffer":
        """An alias that is mapped read-only, here and wherever it is sent.

        numpy raises on a write. torch has no read-only tensors, so an in-place operation crashes the process.
        """
        return self._alias(True)

    def _alias(self, protected: bool) -> "Buffer":
        return make_buffer(self._reference, self.shape, self.dtype, offset_of(self), self.strides, protected)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a buffer of shape () has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator["Buffer"]:
        return map(self.__getitem__, range(len(self)))

    def __setitem__(self, index: object, value: object) -> NoReturn:
        raise TypeError("write to a buffer through a view of it, as in buffer.numpy()[:] = 1")

    # A single element converts and compares by its value. Without these, int() would read its bytes as text.

    def _element(self) -> Any:
        if self.shape:
            raise TypeError(f"a buffer of shape {self.shape} is not one number: index it, or use numpy() or torch()")
        return self.copy_to_host()

    def __int__(self) -> int:
        return int(self._element())

    def __float__(self) -> float:
        return float(self._element())

    def __complex__(self) -> complex:
        return complex(self._element())

    def __bool__(self) -> bool:
        return bool(self.shape or self._element())

    def _compare(self, other: Any, relation: Callable[[Any, Any], Any]) -> Any:
        if isinstance(other, Buffer) and not (self.shape and other.shape):
            other = other._element()
        elif is_instance(other, "torch", "Tensor"):  # which would only say that they are not the same object
            return relation(self._element().item(), other)
        elif not isinstance(other, numbers.Number | np.generic) and (self.shape or not isinstance(other, str | bytes)):
            return NotImplemented
        return bool(relation(self._element(), other))

    def __eq__(self, other: object) -> Any:
        return self._compare(other, operator.eq)

    def __lt__(self, other: object) -> Any:
        return self._compare(other, operator.lt)

    def __le__(self, other: object) -> Any:
        return self._compare(other, operator.le)

    def __gt__(self, other: object) -> Any:
        return self._compare(other, operator.gt)

    def __ge__(self, other: object) -> Any:
        return self._compare(other, operator.ge)

    def __hash__(self) -> int:
        if not self.shape:
            raise TypeError("a buffer's element can change, so it cannot be a key: convert it with int() or float()")
        return object.__hash__(self)

    # Protocols. The buffer protocol is native.

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> npt.NDArray[Any]:
        return np.asarray(self.numpy(), dtype, copy=copy)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        return interchange.to_dlpack(self._viewed(), stream, max_version, dl_device, copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        return interchange.dlpack_device(self.pool)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return interchange.cuda_array_interface(self)

    # Ordering

    @property
    def ready(self) -> bool:
        """Whether an access would go ahead, or raise, without waiting for the sender's GPU work."""
        return self._reference.ready

    def wait(self, timeout: float | None = None) -> bool:
        """Waits for the sender's GPU work, as the first access does. Returns False if the time runs out."""
        return self._reference.wait(deadline(timeout))

    def use_stream(self, stream: object) -> None:
        """Declares that this process's GPU work on the buffer is on that stream, so fences wait for no other."""
        info = info_of(self.pool)
        if info.kind == "host":
            foreign.stream_handle(stream)
        else:
            self._reference.session.fences.narrow(self._reference, stream, info.device)

    def __copy__(self) -> "Buffer":
        return self._alias(self.readonly)

    def __deepcopy__(self, memo: object) -> "Buffer":
        return self.pool.copy_from(self)

    def __reduce__(self) -> NoReturn:
        """multiprocessing's pickler and ours never ask. A copy of the bytes would cut off a receiver's writes."""
        raise TypeError(
            "this pickler cannot take an ipcmem.Buffer, whose bytes would stay behind in the daemon. "
            "To send it, wrap it in client.share(buffer). To save it, save buffer.copy_to_host()"
        )

    def __repr__(self) -> str:
        try:
            where = f"in {self.pool.name!r}"
        except IpcMemError as error:
            where = f"({type(error).__name__})"
        return f"<ipcmem.Buffer {self.shape} {self.dtype} {where}{', read-only' * self.readonly}>"


set_buffer_class(Buffer)


def _basic_index(item: Any) -> Any:
    if item is None or item is ... or isinstance(item, slice):
        return item
    if isinstance(item, int | np.integer) and not isinstance(item, bool):
        return operator.index(item)
    raise TypeError(f"index a buffer with integers, slices, None or ..., not {item!r}: that would need a copy")


def buffer_of(view: Any) -> Buffer:
    """The buffer under a numpy, torch, CuPy, cuda.core or other view of a pool, with the view's layout.

    Raises ValueError for an array that is not in a pool.
    """
    if isinstance(view, Buffer):
        return view
    if is_instance(view, "cuda.core", "Buffer"):
        array = Strided(view, int(view.handle), (view.size,), (1,), np.dtype("uint8"))
    else:
        array = foreign.describe(view, own_streams.free)
    found = locate(array.address)
    if found is None:
        raise ValueError(f"this {type(view).__name__} does not view an ipcmem pool: use pool.copy_from()")
    reference, offset, readonly = found
    readonly = readonly or (isinstance(view, np.ndarray) and not view.flags.writeable)
    return make_buffer(reference, array.shape, array.dtype, offset, array.strides, readonly)
