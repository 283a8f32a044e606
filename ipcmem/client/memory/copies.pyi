from typing import Any

from ipcmem.client.references.reference import Reference

class Copy:
    owner: Any
    source: int
    nbytes: int
    itemsize: int
    device: int
    shape: tuple[int, ...] | None
    strides: tuple[int, ...] | None
    reference: Reference
    start: int
    target: int
    target_device: int
    def __init__(self, owner: object, source: int, nbytes: int, device: int, reference: Reference) -> None: ...

def gather(kernel: int, stream: int, target: int, array: object) -> None: ...
