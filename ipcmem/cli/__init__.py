"""The `ipcmem` command."""

from ipcmem.cli.app import main

__all__ = ["main"]
