"""`ipcmem serve`."""

import logging
import os
import socket

from ipcmem.server import run as server

log = logging.getLogger("ipcmem")


def _notify_systemd() -> None:
    path = os.environ.get("NOTIFY_SOCKET")
    if not path:
        return
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as connection:
        try:
            connection.sendto(b"READY=1", "\0" + path[1:] if path[0] == "@" else path)
        except OSError as error:
            log.warning("cannot tell systemd that the daemon is ready: %s", error)


def run(options: server.Options) -> None:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    server.run(options, ready=_notify_systemd)
