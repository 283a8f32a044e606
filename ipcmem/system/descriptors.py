"""This process's table of descriptors."""

import os
import select


def fill_standard() -> None:
    """Opens /dev/null as any standard stream that is closed. Otherwise `print` could write into shared memory."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(fd, True)
    os.close(fd)


def require_spare(count: int) -> None:
    """Raises OSError unless so many more can be opened."""
    opened = []
    try:
        for _ in range(count):
            opened.append(os.eventfd(0))
    except OSError as error:
        raise OSError(error.errno, f"{error.strerror}: close some, or raise `ulimit -n`") from None
    finally:
        for fd in opened:
            os.close(fd)


def received(extras: list[tuple[int, int, bytes]]) -> list[int]:
    """The descriptors in the ancillary data of a `recvmsg`."""
    return [fd for _, _, packed in extras for fd in memoryview(packed).cast("i")]


def is_hung_up(fd: int, within: float = 0) -> bool:
    """Whether the other end of a socket or a pipe is closed, or closes within so many seconds."""
    poller = select.poll()
    poller.register(fd, select.POLLRDHUP)
    return bool(poller.poll(within * 1000))
