"""Each kind of module, weight and attribute, in each stored form."""

import copy
import io

import pytest

from tests.torch.mirrors.model import TOKENS, Model, agrees, ignore, nn, on_meta, torch

# isort: split
from ipcmem.torch import Mirror, share_module
from tests.torch.module_kinds import KINDS, UNPICKLABLE, X, net

pytestmark = [
    pytest.mark.filterwarnings(f"ignore:{text}")
    for text in ("(?s).*deprecated", ".*reduce_range", ".*Converting a tensor", ".*torch.tensor results")
]
gpu = pytest.mark.gpu


@pytest.mark.parametrize("pool", ["host", pytest.param("pinned", marks=gpu), pytest.param("cuda:0", marks=gpu)])
def test_a_module_keeps_its_dtypes(client, publish, where, pool):
    publish(pool=pool)
    mirror = Mirror(client, "model", on_meta().bfloat16(), device=where)
    for step in (mirror.refresh, lambda: (mirror.refresh(), mirror.sleep(), mirror.wake())):
        wanted = Model().bfloat16()
        wanted.load_state_dict(publish(Model().double(), pool).state_dict())
        step()
        torch.testing.assert_close(mirror.module.state_dict(), wanted.to(where).state_dict(), rtol=0, atol=0)
        assert mirror.module.head.weight is mirror.module.embed.weight


class Layouts(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(4, 4, 3).to(memory_format=torch.channels_last)
        fused = torch.rand(6, 5)
        self.fused, self.rows, self.columns = (nn.Parameter(view) for view in (fused, fused[2:4], fused[:, 1]))
        for name, tensor in {
            "empty": torch.rand(0, 3),
            "scalar": torch.rand(()),
            "flags": torch.rand(7) < 0.5,
            "every_other": torch.rand(20)[1::2],
            "complex": torch.rand(3, dtype=torch.complex64),
            "fp8": torch.rand(9).to(torch.float8_e4m3fn),
            "sparse": torch.rand(3, 3).to_sparse(),
        }.items():
            self.register_buffer(name, tensor)
        self.register_buffer("expanded", torch.rand(4).expand(3, 4))
        self.register_buffer("conjugate", self.complex.conj())


@pytest.mark.parametrize("pool", ["host", pytest.param("pinned", marks=gpu), pytest.param("cuda:0", marks=gpu)])
def test_every_layout_arrives_and_views_stay_views(client, publish, where, pool):
    publish(Layouts(), pool)
    mirror = Mirror(client, "model", Layouts(), device=where)
    model, module = publish(Layouts(), pool), mirror.module
    assert mirror.refresh()
    for _ in range(2):
        torch.testing.assert_close(module.state_dict(), model.state_dict(), rtol=0, atol=0, check_device=False)
        mirror.sleep()
        mirror.wake()
    assert module.conv.weight.is_contiguous(memory_format=torch.channels_last)
    assert module.rows.data_ptr() == module.fused[2].data_ptr() and module.columns.stride() == (5,)
    torch.save(module.scalar, file := io.BytesIO())
    assert torch.load(io.BytesIO(file.getvalue())).untyped_storage().nbytes() == 4


def test_a_conjugate_view_is_no_other_name_for_its_base(client):
    client.store["model"] = {name: each for name, each in Layouts().state_dict().items() if name != "conjugate"}
    with pytest.raises(ValueError, match="conjugate is not in the state dict"):
        Mirror(client, "model", Layouts(), device="cpu")


def outputs(module):
    found = module(X)
    return found[0] if isinstance(found, tuple) else found


def made(kind):
    module = (KINDS | UNPICKLABLE)[kind]()
    outputs(module.eval())
    return module


@pytest.mark.parametrize("kind", KINDS | UNPICKLABLE)
def test_any_shared_module_computes_what_the_latest_did(client, kind):
    with torch.no_grad():
        share_module(client, "model", model := made(kind))
        mirrors = [Mirror(client, "model", (KINDS | UNPICKLABLE)[kind](), device="cpu")]
        mirrors += [Mirror(client, "model", device="cpu")] if kind in KINDS else []
        for is_asleep in (False, True):
            assert all(torch.equal(outputs(mirror.module), outputs(model)) for mirror in mirrors)
            share_module(client, "model", model := made(kind))
            for mirror in mirrors:
                if is_asleep:
                    mirror.sleep()
                    with pytest.raises(RuntimeError, match="asleep"):
                        outputs(mirror.module)
                assert mirror.refresh()
                mirror.wake()
        for mirror in mirrors:
            mirror.sleep()
            mirror.wake()
            assert torch.equal(outputs(mirror.module), outputs(model))


@pytest.mark.parametrize("kind", [kind for kind in KINDS | UNPICKLABLE if kind not in ("attributes", "script int8")])
def test_any_state_dict_is_loaded_as_torch_would(client, kind):
    with torch.no_grad():
        client.store["model"] = made(kind).state_dict()
        module, twin = ((torch.manual_seed(0), made(kind))[1] for _ in range(2))
        mirror = Mirror(client, "model", module, device="cpu")
        client.store["model"] = state = made(kind).state_dict()
        twin.load_state_dict(state)
        assert mirror.refresh() and torch.equal(outputs(mirror.module), outputs(twin))
        mirror.sleep()
        mirror.wake()
        assert torch.equal(outputs(mirror.module), outputs(twin))


def test_the_two_forms_can_take_turns(client, where):
    share_module(client, "model", Model())
    mirror = Mirror(client, "model", device=where)
    for _ in range(2):
        mirror.sleep()
        client.store["model"] = (model := Model()).state_dict()
        assert mirror.refresh()
        mirror.wake()
        assert agrees(mirror, model, where)
        share_module(client, "model", model := Model())
        assert mirror.refresh() and agrees(mirror, model, where)


def test_a_file_with_one_name_for_a_tied_weight_will_do(client, where, tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    safetensors.save_model(model := Model(), tmp_path / "model.safetensors")
    client.store["model"] = state = safetensors.load_file(tmp_path / "model.safetensors")
    assert len(state) < len(model.state_dict())
    assert agrees(Mirror(client, "model", on_meta(), device=where), model, where)


def test_a_layer_trains_only_if_both_did_and_a_refresh_keeps_its_mode_and_its_attributes(client):
    share_module(client, "model", model := net())
    assert not Mirror(client, "model", net().eval(), device="cpu").module[2].training
    mirror = Mirror(client, "model", net(), device="cpu")
    assert mirror.module[2].training
    mirror.module.eval()[2].p = 0.25
    share_module(client, "model", model)
    assert mirror.refresh() and mirror.module[2].p == 0.25
    model[2].p = 0.125
    share_module(client, "model", model)
    assert mirror.refresh() and mirror.module[2].p == 0.125 and not mirror.module[2].training


def test_a_tensor_in_an_attribute_keeps_its_address(client, where):
    def shifted():
        (model := nn.Linear(2, 2)).shift = torch.rand(2)
        return model.to(where)

    share_module(client, "model", shifted())
    mirror = Mirror(client, "model", device=where)
    shift = mirror.module.shift
    share_module(client, "model", model := shifted())
    assert mirror.refresh() and torch.equal(shift, model.shift) and mirror.module.shift.data_ptr() == shift.data_ptr()


@pytest.mark.parametrize("make", [Model, on_meta])
def test_a_module_keeps_its_parameters_for_an_optimizer_that_has_them(client, publish, where, make):
    model, module = publish(), make()
    module.norm.requires_grad_(False)
    optimizer = torch.optim.SGD(module.parameters(), 0.1)
    mirror = Mirror(client, "model", module, device=where)
    module(TOKENS.to(where)).sum().backward()
    optimizer.step()
    assert not agrees(mirror, model, where) and module.norm.weight.grad is None


class Caching(nn.Linear):
    """It replaces one buffer with a cast, and the other with a longer one."""

    def __init__(self, has_loading_code=False):
        super().__init__(4, 4)
        self.register_buffer("mean", torch.rand(4, dtype=torch.float64), persistent=False)
        self.grow(1)
        if has_loading_code:
            self.register_load_state_dict_post_hook(ignore)

    def grow(self, length):
        self.length = length
        self.register_buffer("places", torch.arange(length, device=self.weight.device)[:, None], persistent=False)

    def forward(self, x):
        if len(x) > self.length:
            self.grow(len(x))
        self.mean = self.mean.to(x)
        return super().forward(x - self.mean) + self.places[: len(x)]


@pytest.mark.parametrize("has_loading_code", [False, True])
def test_buffers_that_a_layer_replaces_stay_right(client, publish, where, has_loading_code):
    x, module = torch.rand(3, 4, device=where), Caching(has_loading_code)
    model = publish(copy.deepcopy(module))
    mirror, mean = Mirror(client, "model", module, device=where), model.mean
    for is_asleep in (False, True, False):
        with torch.inference_mode():
            assert torch.allclose(module(x), model.to(where)(x))
        if is_asleep:
            mirror.sleep()
        model = publish(Caching(has_loading_code))
        if "weight" in client.store["model"]:  # a state dict, which has no mean
            model.mean = mean
        assert mirror.refresh()
        mirror.wake()
    assert torch.allclose(module(x), model.to(where)(x))
