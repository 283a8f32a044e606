"""Runs a function as soon as the program has imported a library."""

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _Loader:
    def __init__(self, loader: Any, then: Callable[[], object]) -> None:
        self._loader, self._then = loader, then

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._then()


class _Finder:
    def __init__(self, name: str, then: Callable[[], object]) -> None:
        self._name, self._then, self._is_asking = name, then, False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != self._name or self._is_asking or name in sys.modules:
            return None
        self._is_asking = True  # Python holds its import lock around a finder
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._is_asking = False
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader, self._then)
        return spec  # type: ignore[no-any-return]


def after_import(name: str, then: Callable[[], object]) -> None:
    """At once, if it has."""
    if sys.modules.get(name) is None:
        sys.meta_path.insert(0, _Finder(name, then))
    else:
        importlib.import_module(name)  # another thread may be half-way through it
        then()
