"""Importing this registers the joblib backend "ipcmem". Needs joblib."""

import importlib.util

for _name in ("joblib", "cloudpickle"):
    if importlib.util.find_spec(_name) is None:
        raise ModuleNotFoundError(f'ipcmem.joblib needs {_name}: run `pip install "ipcmem[joblib]"`', name=_name)

import joblib

from ipcmem.joblib._backend import IpcMemBackend

__all__: list[str] = []

joblib.register_parallel_backend("ipcmem", IpcMemBackend)
