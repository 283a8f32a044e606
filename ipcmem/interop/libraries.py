"""The libraries that ipcmem works with and does not depend on."""

import functools
import importlib
import re
import sys
from typing import Any

_OLDEST = {"torch": "2.4"}


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:2]]


@functools.cache
def is_too_old(name: str) -> bool:
    """For one that has been imported."""
    return name in _OLDEST and _numbers(sys.modules[name].__version__) < _numbers(_OLDEST[name])


@functools.cache
def load(name: str) -> Any:
    try:
        library = importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(f"this needs {name}, which is not installed", name=name) from error
    if is_too_old(name):
        raise ImportError(f"ipcmem needs {name} {_OLDEST[name]} or later, and this is {library.__version__}", name=name)
    return library


def is_instance(obj: object, module: str, name: str) -> bool:
    """Without importing the module: if nobody has, there is no such object."""
    return isinstance(obj, getattr(sys.modules.get(module), name, ()))
