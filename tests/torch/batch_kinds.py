"""The samples and batches on which our DataLoader is compared with torch's."""

import collections
import dataclasses

import numpy as np
import torch

Point = collections.namedtuple("Point", "x y")


class Tagged(torch.Tensor):
    pass


class Padded(torch.Tensor):
    pass


class Fields(dict):
    pass


class Rows(list):
    pass


@dataclasses.dataclass
class Record:
    x: object


class Handle:
    """Only multiprocessing's pickler can send it."""

    def __init__(self, x):
        self.x = x

    def __reduce__(self):
        raise TypeError("a handle cannot be pickled")


class SelfPinning:
    def __init__(self, x):
        self.x, self.was_pinned = x, False

    def pin_memory(self):
        self.was_pinned = True
        return self


def noted(obj):
    obj.note = "noted"
    return obj


def numbers(*shape, dtype=torch.float32):
    return torch.arange(int(np.prod(shape))).reshape(shape).to(dtype)


def samples_to_collate():
    x, image = numbers(40, 30), numbers(2, 3, 4, 5)
    last = image.contiguous(memory_format=torch.channels_last)
    return {
        "plain": [x, x + 1],
        "transposed": [x.T, x.T],
        "channels last": [last, last],
        "one channel, last": [numbers(2, 4, 5, 1).permute(0, 3, 1, 2)] * 2,
        "channels last in 3D": [numbers(2, 3, 4, 5, 6).contiguous(memory_format=torch.channels_last_3d)] * 2,
        "mixed formats": [last, image],
        "decoded images": [numbers(4, 5, 3).permute(2, 0, 1)] * 2,
        "no dimensions": [x[0, 0], x[0, 1]],
        "empty": [x[:0], x[:0]],
        "bfloat16": [x.bfloat16()] * 2,
        "narrow, then wide": [x.half(), x.double()],
        "integers, then floats": [x.long(), x],
        "long, then short": [x, x[:5]],
        "short, then long": [x[:5], x],
        "sparse": [x.to_sparse()] * 2,
        "dense, then sparse": [x, x.to_sparse()],
        "nested": [torch.nested.nested_tensor([x[0], x[1, :3]])] * 2,
        "a tensor, then a number": [x, 1],
        "subclass": [noted(x.as_subclass(Tagged))] * 2,
        "plain, then subclass": [x, x.as_subclass(Tagged)],
        "gradients": [x.clone().requires_grad_()] * 2,
        "numpy": [x.numpy().T, x.numpy().T],
        "numpy backwards": [x.numpy()[::-1]] * 2,
        "numpy text": [np.array(["a"])] * 2,
        "scalars": [(1, 2.0, True, np.float16(3), np.bool_(True), "a", b"b")] * 2,
        "containers": [(Point(x, 1), noted(Fields(x=x)), noted(Rows([x])))] * 2,
        "other mappings": [(collections.defaultdict(None, x=x), noted(collections.UserDict(x=x)))] * 2,
        "ragged lists": [[1], [1, 2]],
        "dataclass": [Record(x)] * 2,
    }


def whole_batches():
    x, array = numbers(40, 60), np.arange(2400.0).reshape(40, 60)
    readonly = array.copy()
    readonly.flags.writeable = False
    return {
        "plain": x,
        "small": numbers(2, 3).T,
        "transposed": x.T,
        "gaps": x[::2, 5:20],
        "a channels-last crop": numbers(2, 9, 9, 3).permute(0, 3, 1, 2)[..., 1:5, 1:5],
        "one channel, last": numbers(2, 4, 5, 1).permute(0, 3, 1, 2),
        "expanded": x[0].expand(3, 60),
        "empty": x[40:],
        "twice": {"inputs": x, "labels": x},
        "a container twice": [{"x": x}] * 2,
        "shifted": (x[:, :-1], x[:, 1:]),
        "two dtypes": [x, x.view(torch.int32)],
        "attributes": noted(numbers(3)),
        "gradients": [numbers(3).requires_grad_(), torch.nn.Parameter(numbers(3))],
        "subclass": [noted(x[3:].T.as_subclass(Tagged)), x],
        "sparse": [x.to_sparse(), x.to_sparse_csr()],
        "nested": torch.nested.nested_tensor([x[0], x[1, :3]]),
        **({"meta": x.to("meta")} if torch.__version__ >= "2.7" else {}),  # earlier workers cannot send one
        "numpy": [array, array, array[1:], array.T, array[::-1], array[:2, ::2], readonly, torch.from_numpy(array)],
        "numpy's axes": [each.reshape(4, 10, 60).transpose(1, 0, 2) for each in (array, readonly)],
        "numpy's other types": [array.astype(each) for each in (">f4", "M8[s]", "U3", "i2,f8", object)],
        "containers": [Point(x, 1), noted(Fields(x=x)), noted(Rows([x])), x.shape, range(2)],
        "dataclass": Record(x),
        "registered reducer": Handle(x),
        "pins itself": SelfPinning(x),
    }
