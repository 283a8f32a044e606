"""The public interface is the documented one, and stored pickles find what they name."""

import inspect
import re

import pytest

import ipcmem
from tests.support import ROOT, python

# Released names. This list may grow, and never shrinks.
RELEASED = """
AccessDenied AllocationHandle Buffer Cache CacheStats Client CudaUnavailable Daemon DaemonUnavailable IncompleteBuffer
IpcMemError Packed Pool PoolExhausted PoolInUse PoolNotFound PoolStats ProcessPoolExecutor ProtocolError Queue
QueueStats Service SettingsConflict Shared ShutDown StaleBuffer Store Subscription Topic WorkerDied await_any buffer_of
capturing connect synchronize wait
"""
MEMBERS = {
    "AllocationHandle": "backing close device_uuid fd ipc_descriptor nbytes offset pool_uuid segment_size",
    "Buffer": "allocation_handle as_readonly copy_to_host cuda_core cupy dtype itemsize nbytes ndim numpy pool ptr "
    "readonly ready shape size strides torch use_stream view wait",
    "Cache": "delete stats",
    "CacheStats": "capacity hits items misses nbytes",
    "Client": "address cache pack pool pools queue register_pool remove_pool service share store topic",
    "Daemon": "address pid",
    "Packed": "",
    "Pool": "capacity copy_from empty kind memory_resource name stats trim uuid zeros",
    "PoolStats": "buffers capacity in_transit reserved used",
    "ProcessPoolExecutor": "kill_workers map shutdown submit terminate_workers",
    "Queue": "aclaim aclaim_batch aget aget_batch aput claim claim_batch dead_letter delete dropped empty full get "
    "get_batch get_nowait maxsize name put put_nowait qsize shutdown stats",
    "QueueStats": "claims dropped gets items nbytes oldest_age puts redeliveries waiting_to_get waiting_to_put",
    "Service": "acall call delete name serve shutdown stats submit",
    "Shared": "load",
    "Store": "await_value awatch get put wait watch",
    "Subscription": "aclaim aclaim_batch aget aget_batch claim claim_batch close dropped empty full get get_batch "
    "get_nowait qsize stats",
    "Topic": "apublish delete name publish shutdown subscribe wait_for_subscribers",
}
INHERITED = {
    "Store": "keys values items pop popitem setdefault update clear",
    "Cache": "count index",
    "Packed": "count index",
}


def documented(section):
    """From the first column of a section's tables: each name, and its signature if it has one."""
    text = (ROOT / "docs/reference.md").read_text().partition(f"\n## {section}\n")[2].partition("\n## ")[0]
    cells = " ".join(line.split(" | ")[0] for line in text.splitlines() if line.startswith("| `"))
    return dict(re.findall(r"`(\w+)(\(.*?\))?`", cells))


def signature(function):
    found = inspect.signature(function)
    parameters = [p.replace(annotation=p.empty) for p in found.parameters.values() if p.name != "self"]
    return str(found.replace(parameters=parameters, return_annotation=found.empty)).replace("'", '"')


def check_signatures(owner, section):
    for name, written in documented(section).items():
        assert not written or written.startswith("(...") or signature(getattr(owner, name)) == written


def test_the_top_level_is_the_released_and_documented_one():
    assert (
        sorted(ipcmem.__all__)
        == RELEASED.split()
        == sorted([*documented("Functions"), *documented("Errors"), *MEMBERS])
    )
    check_signatures(ipcmem, "Functions")


@pytest.mark.parametrize("name", MEMBERS)
def test_each_class_has_exactly_its_released_and_documented_members(name):
    cls = getattr(ipcmem, name)
    public = {member for member in [*dir(cls), *inspect.get_annotations(cls)] if not member.startswith("_")}
    assert sorted(public - {*INHERITED.get(name, "").split()}) == MEMBERS[name].split() == sorted(documented(name))
    check_signatures(cls, name)


def test_the_torch_module_is_the_documented_one():
    pytest.importorskip("torch")
    assert sorted(ipcmem.torch.__all__) == ["DataLoader", "Mirror", "load_module", "share_memory_", "share_module"]
    assert sorted(documented("ipcmem.torch")) == ipcmem.torch.__all__
    check_signatures(ipcmem.torch, "ipcmem.torch")
    members = [member for member in dir(ipcmem.torch.Mirror) if not member.startswith("_")]
    assert members == ["asleep", "module", "refresh", "sleep", "version", "wake"] == sorted(documented("Mirror"))
    check_signatures(ipcmem.torch.Mirror, "Mirror")


def test_the_ray_module_is_the_documented_one():
    module = pytest.importorskip("ipcmem.ray")
    assert sorted(documented("ipcmem.ray")) == module.__all__ == ["broadcast", "register"]
    check_signatures(module, "ipcmem.ray")


# What a pickle in the store, or in a queue, may name. Another release must find each of them.
STORED_NAMES = {
    "": "Queue Service Topic Store _array _load",
    ".protocol": "ChannelSettings PoolInfo",
    ".errors": "DaemonUnavailable StaleBuffer",
    ".client.native": "unpack load_reference",
    ".client.client": "_client_of",
    ".client.channels.chain": "Chain",
    ".client.channels.queue": "_OwnLetters",
    ".client.datasets.cache": "_load",
    ".client.datasets.packed": "_load _redeem",
    ".client.memory.pool": "pool_for",
    ".client.memory.tickets": "load_reference",
    ".client.objects.arrays": "_as_memoryview",
    ".client.objects.shared": "unpack _itself _load",
    ".client.objects.tensors": "_load_storage _load_tensor",
    ".client.session.session": "find",
    ".interop.numpy": "_as_subclass _restore_masked",
    ".interop.torch": (
        "rebuild_tensor _restore_sparse _restore_storage _restore_tensor _restore_typed_storage _set_attributes"
    ),
}
STORED_TORCH_NAMES = {
    ".torch._layers": "_restore_script",
    ".torch._queues": "Queue SimpleQueue",
}


@pytest.mark.parametrize("stored", [STORED_NAMES, STORED_TORCH_NAMES], ids=["core", "torch"])
def test_a_fresh_process_finds_what_stored_pickles_name(stored):
    if stored is STORED_TORCH_NAMES:
        pytest.importorskip("torch")
    names = [f"cipcmem{module}\n{name}\n." for module, names in stored.items() for name in names.split()]
    code = "import ipcmem.client, pickle, sys; print(all(callable(pickle.loads(n.encode())) for n in sys.argv[1:]))"
    assert python(code, *names).stdout == "True\n"
