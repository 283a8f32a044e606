class Vacancy:
    def __init__(self, address: int, size: int) -> None: ...

class Mapping:
    address: int
    size: int
    device: int
    needs_cuda: bool
    readonly: bool
    device_address: int
    landing: int
    registered: int
    pinnable: bool
    def __init__(self, address: int, size: int, device: int, needs_cuda: bool, readonly: bool) -> None: ...
    def close(self) -> None: ...
