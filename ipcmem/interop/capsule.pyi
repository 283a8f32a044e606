from collections.abc import Callable
from typing import Any

def pack(
    buffer: object,
    address: int,
    device: tuple[int, int],
    code: int,
    versioned: bool = False,
    copied: bool = False,
) -> object: ...
def peek(
    capsule: object,
) -> tuple[int, tuple[int, int], tuple[int, int, int], tuple[int, ...], tuple[int, ...] | None]: ...
def watch_exchange(cls: type, note: Callable[[Any], None]) -> None: ...
