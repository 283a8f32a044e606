"""Registers the transport, if Ray's experimental interface is still the one that it was written for."""

import inspect
from typing import Any

import ray

_WRITTEN_FOR = "2.61"


def _parameters(function: Any) -> list[str]:
    return list(inspect.signature(function).parameters)


def _checked_transport() -> type:
    """A difference would otherwise show only in an actor, in the middle of a transfer."""
    from ray.experimental import TensorTransportManager, register_tensor_transport
    from ray.experimental.rdt.rdt_store import RDTStore

    from ipcmem.ray._transport import Transport

    if missing := sorted(TensorTransportManager.__abstractmethods__ - vars(Transport).keys()):
        raise TypeError(f"a transport must also have {', '.join(missing)}")
    for name in (name for name in vars(Transport) if not name.startswith("_")):
        theirs, ours = _parameters(getattr(TensorTransportManager, name)), _parameters(getattr(Transport, name))
        if theirs != ours:
            raise TypeError(f"{name} takes ({', '.join(theirs)})")
    arguments = _parameters(register_tensor_transport)
    if arguments[:4] != ["transport_name", "devices", "transport_manager_class", "data_type"]:
        raise TypeError(f"register_tensor_transport takes ({', '.join(arguments)})")
    if not isinstance(getattr(RDTStore(), "_rdt_store", None), dict):
        raise TypeError("its store of results has another form")
    Transport().extract_tensor_transport_metadata("", [])  # which fills in Ray's own metadata
    return Transport


def register() -> None:
    """Makes `tensor_transport="ipcmem"` known. Call it before defining the actors. A second call does nothing."""
    try:
        import torch
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError("the transport is for torch's tensors: install torch", name="torch") from error
    try:
        transport = _checked_transport()
    except (ImportError, AttributeError, TypeError) as difference:
        raise RuntimeError(
            f"the experimental tensor transport interface of Ray {ray.__version__} is not the one that ipcmem knows "
            f'({difference}): run `pip install "ray=={_WRITTEN_FOR}.*"`, or upgrade ipcmem'
        ) from difference
    try:
        ray.experimental.register_tensor_transport("ipcmem", ["cpu", "cuda"], transport, torch.Tensor)
    except ValueError as error:
        if "already registered" not in str(error):  # by an earlier call, or in an actor by Ray itself
            raise
