"""The libraries that ipcmem works with and does not depend on."""

import functools
import importlib
import sys
from typing import Any


@functools.cache
def load(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(f"this view needs {name}, which is not installed", name=name) from error


def is_instance(obj: object, module: str, name: str) -> bool:
    """Without importing the module: if nobody has, there is no such object."""
    return isinstance(obj, getattr(sys.modules.get(module), name, ()))
