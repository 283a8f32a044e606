"""What of ordering needs no GPU: `stream=` on the host, and the watch on torch."""

import asyncio
import contextlib

import numpy as np
import pytest

import ipcmem
from tests.support import python


def calls(client):
    queue, topic = client.queue(), client.topic()
    return [
        queue.put,
        queue.put_nowait,
        lambda obj, **options: asyncio.run(queue.aput(obj, **options)),
        topic.publish,
        lambda obj, **options: asyncio.run(topic.apublish(obj, **options)),
        client.share,
        lambda obj, **options: client.store.put("value", obj, **options),
    ]


@pytest.mark.parametrize("stream", [True, "cuda", 1.5, -1, 12345, 1 << 70, np.zeros(1), int, object()])
def test_what_is_no_stream_is_refused(client, stream):
    for call in calls(client):
        with pytest.raises((TypeError, ValueError), match="stream must be"):
            call(np.ones(3), stream=stream)
    assert "value" not in client.store


def test_the_default_stream_is_taken_and_starts_no_cuda(client):
    code = """
import sys, numpy, ipcmem
(queue := ipcmem.connect(sys.argv[1]).queue()).put(numpy.ones(3), stream=0)
print(queue.get(), ipcmem.system.forking.cuda_began())
"""
    assert python(code, client.address).stdout == "[1. 1. 1.] False\n"


def test_exports_are_seen_if_torch_is_imported_later(torch):
    code = """
import ipcmem, numpy, torch
from ipcmem.interop.torch_exports import is_exported
tensors = [torch.ones(3) for _ in range(4)]
numpy.from_dlpack(tensors[0][1:]), torch.utils.dlpack.to_dlpack(data=tensors[1]), tensors[2].numpy()
print(*(is_exported(tensor.untyped_storage()) for tensor in tensors), type(torch.__loader__).__name__)
"""
    assert python(code).stdout == "True True False False SourceFileLoader\n"


def test_a_host_view_through_dlpack_keeps_its_memory_when_the_tensor_moves(client, host, torch):
    tensor = torch.ones(1 << 20)
    view = np.from_dlpack(tensor)
    with contextlib.suppress(RuntimeError):  # in older releases, the export is another tensor that could not follow
        ipcmem.torch.share_memory_(tensor, pool=host)
    others = [torch.zeros(1 << 20) for _ in range(4)]
    assert others and (view == 1).all() and (tensor.is_shared() or torch.__version__ < "2.8")


def test_a_mock_of_torch_is_left_alone():
    code = (
        "import sys, unittest.mock as mock; sys.modules['torch'] = mock.MagicMock(); import ipcmem; print(ipcmem.Pool)"
    )
    assert "ipcmem.Pool" in python(code).stdout
