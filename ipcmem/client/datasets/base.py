"""What both kinds of dataset have in common: iterating, and travelling as a buffer does."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any, NoReturn


class Dataset(Sequence[Any]):
    __slots__ = ()

    def __init_subclass__(cls) -> None:
        ForkingPickler.register(cls, cls.__reduce_in_parcel__)

    @abstractmethod
    def __reduce_in_parcel__(self, is_snapshot: bool = False) -> Any:
        """With its references, for which multiprocessing's pickler writes tickets."""

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            f"this pickler cannot take an ipcmem.{type(self).__name__}, whose elements would stay behind in the "
            "daemon. To send it, wrap it in client.share(dataset). To save it, save list(dataset)"
        )

    def __iter__(self) -> Iterator[Any]:
        """Sequence's own would take an IndexError from inside a lookup for the end."""
        return (self[index] for index in range(len(self)))
