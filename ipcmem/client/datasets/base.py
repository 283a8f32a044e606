"""What both kinds of dataset have in common: iterating, and travelling as a buffer does."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn


class Dataset(Sequence[Any]):
    __slots__ = ()

    def __init__(self, *arguments: object, **options: object) -> None:
        raise TypeError(
            "a Packed or a Cache comes from client.pack() or client.cache(). If a library has taken one for a list of "
            "datasets, give it torch.utils.data.Subset(dataset, range(len(dataset)))"
        )

    @abstractmethod
    def __reduce_in_parcel__(self, is_snapshot: bool = False) -> Any:
        """The parcel's message lists its blocks, so it needs no tickets."""

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            f"this pickler cannot take an ipcmem.{type(self).__name__}, whose elements would stay behind in the "
            "daemon. To send it, wrap it in client.share(dataset). To save it, save list(dataset)"
        )

    def __iter__(self) -> Iterator[Any]:
        """Sequence's own would take an IndexError from inside a lookup for the end."""
        return (self[index] for index in range(len(self)))
