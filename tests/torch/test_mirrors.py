"""Mirrors, by the same tests on the CPU and on a GPU. `tests/gpu/test_models.py` has what needs one."""

import contextlib
import copy
import io
import itertools
import os
import pickle
import re
import resource
import signal
import sys
import threading
import time
from pathlib import Path

import pytest

import ipcmem
from tests.support import MiB, finish, in_a_child, kill, linger, python, receive, restart, succeeds, wait_until

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402

from ipcmem.torch import Mirror, _versions, share_module  # noqa: E402
from tests.torch.module_kinds import KINDS, UNPICKLABLE, ExtraState, X, net  # noqa: E402

pytestmark = [
    pytest.mark.filterwarnings(f"ignore:{text}")
    for text in ("(?s).*deprecated", ".*reduce_range", ".*Converting a tensor", ".*torch.tensor results")
]
gpu = pytest.mark.gpu
TOKENS = torch.arange(5)


class Model(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.embed, self.norm, self.head = nn.Embedding(50, width), nn.BatchNorm1d(width), nn.Linear(width, 50)
        self.head.weight = self.embed.weight
        self.register_buffer("scale", torch.linspace(1, 2, width, device="cpu"), persistent=False)
        self.eval()

    def forward(self, tokens):
        return self.head(self.norm(self.embed(tokens)) * self.scale)


def on_meta(make=Model):
    with torch.device("meta"):
        return make()


@pytest.fixture(autouse=True)
def empty_store(client):
    yield
    client.store.clear()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=gpu)])
def where(request):
    return request.param


@pytest.fixture(params=["module", "state dict"])
def publish(request, client):
    """Stores a model, a new one by default, and returns it."""

    def publish(model=None, pool=None):
        model = model or Model()
        if request.param == "module":
            share_module(client, "model", model, pool=pool)
        else:
            client.store.put("model", model.state_dict(), pool=pool)
        return model

    return publish


def agrees(mirror, model, where="cpu", module=None):
    found = (mirror.module if module is None else module)(TOKENS.to(where))
    return torch.allclose(found, copy.deepcopy(model).to(where)(TOKENS.to(where)), atol=1e-5)


def addresses(module):
    return [tensor.data_ptr() for tensor in [*module.parameters(), *module.buffers()]]


ROUTES = [("host", "cpu")] + [
    pytest.param(*route, marks=gpu)
    for route in [("cuda:0", "cpu"), *((pool, "cuda") for pool in ("host", "pinned", "cuda:0"))]
]


@pytest.mark.parametrize(("pool", "device"), ROUTES)
def test_it_sleeps_wakes_and_follows_at_the_same_addresses(client, publish, pool, device):
    first = publish(pool=pool)
    mirror = Mirror(client, "model", on_meta(), device=device)
    module, places, version = mirror.module, addresses(mirror.module), mirror.version
    assert agrees(mirror, first, device) and not mirror.asleep and not mirror.refresh()
    assert module.head.weight is module.embed.weight and isinstance(module.head.weight, nn.Parameter)

    with torch.no_grad():
        module.head.bias += 1
        module.scale += 1
    assert not agrees(mirror, first, device)
    second = publish(pool=pool)
    mirror.sleep()
    mirror.sleep()
    assert mirror.asleep and "asleep" in repr(mirror)
    mirror.wake()
    mirror.wake()
    assert agrees(mirror, first, device) and mirror.version == version and not mirror.asleep

    assert mirror.refresh() and agrees(mirror, second, device) and mirror.version == version + 1
    mirror.sleep()
    third = publish(pool=pool)
    assert mirror.refresh() and mirror.asleep and mirror.version == version + 2
    del client.store["model"]
    mirror.wake()
    assert agrees(mirror, third, device) and not mirror.refresh()
    assert mirror.module is module and addresses(module) == places and module.head.weight is module.embed.weight


def test_it_holds_one_version_and_its_module_outlives_it(client, host, publish):
    publish()
    mirror, one = Mirror(client, "model", on_meta(), device="cpu"), host.stats().used
    for step in (lambda: None, mirror.sleep, mirror.wake):
        step()
        model = publish()
        assert host.stats().used == 2 * one
        assert mirror.refresh() and host.stats().used == one
    client.store.clear()
    module = mirror.module
    del mirror, step
    assert host.stats().used == 0 and agrees(None, model, module=module)


def test_it_trains_and_changes_neither_the_store_nor_another_mirror(client, publish, where):
    model = publish()
    mirror, other = (Mirror(client, "model", on_meta(), device=where) for _ in range(2))
    optimizer = torch.optim.SGD(mirror.module.train().parameters(), 0.1)
    for _ in range(2):
        mirror.module(TOKENS.to(where)).square().sum().backward()
        optimizer.step()
        mirror.module.eval()
        assert not agrees(mirror, model, where) and agrees(other, model, where)
        mirror.sleep()
        optimizer.zero_grad()
        mirror.wake()
        assert agrees(mirror, model, where)


def test_a_backward_pass_across_a_refresh_raises(client, publish, where):
    publish()
    mirror = Mirror(client, "model", on_meta(), device=where)
    loss = mirror.module(TOKENS.to(where)).sum()
    publish()
    mirror.refresh()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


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


def untied():
    (model := Model()).head.weight = nn.Parameter(torch.rand(50, 32))
    return model


def changed(**attributes):
    model = Model()
    for name, value in attributes.items():
        setattr(model, name, value)
    return model


WRONG = {
    "shape": (lambda: Model(16), r"has shape \(50, 32\) here and \(50, 16\) there"),
    "more": (lambda: changed(gain=nn.Parameter(torch.ones(1))), "gain is not in the module"),
    "fewer": (lambda: changed(norm=nn.Identity()), "norm.weight is not (shared|in the state dict)"),
}


@pytest.mark.parametrize("is_asleep", [False, True])
@pytest.mark.parametrize("wrong", WRONG)
def test_a_version_that_does_not_match_raises_and_changes_nothing(client, publish, where, wrong, is_asleep):
    model = publish()
    mirror = Mirror(client, "model", on_meta(), device=where)
    version, (make, complaint) = mirror.version, WRONG[wrong]
    with torch.no_grad():
        for each in (model, mirror.module):
            each.head.bias += not is_asleep
    if is_asleep:
        mirror.sleep()
    publish(make())
    with pytest.raises(ValueError, match=f'does not match "model".*{complaint}'):
        mirror.refresh()
    assert (mirror.version, mirror.asleep) == (version, is_asleep)
    mirror.wake()
    assert agrees(mirror, model, where)
    model = publish()
    assert mirror.refresh() and agrees(mirror, model, where)


def test_other_ties_layers_and_values_are_refused(client):
    share_module(client, "model", model := Model())
    mirror = Mirror(client, "model", device="cpu")
    for other, complaint in (
        (untied(), "head.weight is tied to embed.weight here"),
        (
            changed(norm=nn.InstanceNorm1d(32, affine=True, track_running_stats=True)),
            "layer norm is a .*BatchNorm1d here",
        ),
    ):
        share_module(client, "model", other)
        with pytest.raises(ValueError, match=complaint):
            mirror.refresh()
    client.store["model"] = model.state_dict() | {"head.bias": 7}
    with pytest.raises(ValueError, match=r"head\.bias is a tensor here"):
        mirror.refresh()
    client.store["model"] = [1]
    with pytest.raises(TypeError, match='"model" is a list'):
        mirror.refresh()
    assert agrees(mirror, model)


def test_a_mirror_that_cannot_be_made_says_why_and_leaves_the_module_alone(client, publish):
    with pytest.raises(TimeoutError, match='nobody stored "model"'):
        Mirror(client, "model", device="cpu")
    publish()
    before = addresses(other := Model(16))
    with pytest.raises(ValueError, match="has shape"):
        Mirror(client, "model", other, device="cpu")
    assert addresses(other) == before
    with pytest.raises(TypeError, match="not a dict"):
        Mirror(client, "model", {}, device="cpu")
    for device in ("meta", "tpu", None):
        with pytest.raises(ValueError, match='neither "cpu" nor a GPU'):
            Mirror(client, "model", Model(), device=device)
    with pytest.raises(ipcmem.CudaUnavailable):
        Mirror(client, "model", Model(), device="cuda:63")
    with pytest.raises(TypeError, match="one process's own"):
        pickle.dumps(Mirror(client, "model", Model(), device=torch.device("cpu")))


def test_a_state_dict_needs_a_module_with_values_for_what_it_lacks(client):
    client.store["model"] = Model().state_dict()
    with pytest.raises(TypeError, match="is a state dict: build the module"):
        Mirror(client, "model", device="cpu")
    with pytest.raises(ValueError, match="scale is on the meta device"):
        Mirror(client, "model", Model().to("meta"), device="cpu")


def test_loading_code_that_fails_leaves_the_module_as_it_was(client):
    def broken():
        return ExtraState().state_dict() | {"_extra_state": {}}

    client.store["model"] = broken()
    wanted = (module := ExtraState())(X)
    with pytest.raises(KeyError):
        Mirror(client, "model", module, device="cpu")
    assert torch.equal(module(X), wanted)
    client.store["model"] = (model := ExtraState()).state_dict()
    mirror = Mirror(client, "model", module, device="cpu")
    client.store["model"] = broken()
    with pytest.raises(KeyError):
        mirror.refresh()
    assert torch.equal(module(X), model(X))


def test_ctrl_c_in_a_refresh_or_a_wake_leaves_a_whole_version(client, publish, where, monkeypatch):
    def interrupted(pairs, device):
        monkeypatch.undo()
        _versions.copy_all(list(pairs)[:2], device)
        raise KeyboardInterrupt

    model = publish()
    mirror = Mirror(client, "model", on_meta(), device=where)
    publish()
    for step in (mirror.refresh, lambda: (mirror.sleep(), mirror.wake())):
        monkeypatch.setattr(_versions, "copy_all", interrupted)
        with pytest.raises(KeyboardInterrupt):
            step()
        assert mirror.asleep == (step != mirror.refresh)
        mirror.wake()
        assert agrees(mirror, model, where)


def test_every_use_of_a_sleeping_module_raises(client, publish, where):
    publish()
    mirror = Mirror(client, "model", on_meta(), device=where)
    module, weight, tokens = mirror.module, mirror.module.embed.weight, TOKENS.to(where)
    mirror.sleep()
    for use in (
        lambda: module(tokens),
        lambda: module.forward(tokens),
        lambda: module.embed(tokens),
        module.state_dict,
        module.half,
        lambda: copy.deepcopy(module),
        lambda: weight.data,
        lambda: torch.cat([weight, weight]),
        module.scale.tolist,
        lambda: torch.save(weight, io.BytesIO()),
        lambda: client.store.put("other", weight),
        lambda: client.pool("host").copy_from(module.scale),
        lambda: share_module(client, "other", module),
    ):
        with pytest.raises(RuntimeError, match="Mirror is asleep"):
            use()
    assert (weight.shape, weight.device.type, repr(weight)) == (
        (50, 32),
        where,
        "<sleeping Parameter of shape (50, 32)>",
    )
    assert "Embedding" in repr(module) and sum(each.numel() for each in module.parameters()) == 1714
    mirror.wake()
    assert type(weight) is nn.Parameter and type(module.scale) is torch.Tensor and not module._forward_pre_hooks


def test_an_old_view_of_a_sleeping_weight_crashes_with_a_line_and_shows_no_zeros(client):
    code = """if True:
        import sys, torch, ipcmem, ipcmem.torch
        client = ipcmem.connect(sys.argv[1])
        ipcmem.torch.share_module(client, "model", torch.nn.Linear(4, 4))
        mirror = ipcmem.torch.Mirror(client, "model", device="cpu")
        state = mirror.module.state_dict()
        mirror.sleep()
        print(state["bias"].sum())"""
    done = python(code, client.address, check=False)
    assert done.returncode == -signal.SIGSEGV and "Mirror that is asleep" in done.stderr and not done.stdout


def test_weights_that_the_program_has_replaced_are_noticed(client, publish, where):
    publish()
    mirror = Mirror(client, "model", on_meta(), device=where)
    mirror.module.norm.running_mean = mirror.module.norm.running_mean + 1
    mirror.module.scale = cache = mirror.module.scale.clone()
    model = publish()
    assert mirror.refresh() and agrees(mirror, model, where) and mirror.module.scale is cache
    mirror.module.head = nn.Sequential(mirror.module.head)
    nn.utils.parametrize.register_parametrization(mirror.module.norm, "weight", nn.Identity())
    publish(model := Model())
    assert mirror.refresh() and agrees(mirror, model, where)
    for change in (
        nn.Module.double,
        lambda module: setattr(module.head, "bias", nn.Parameter(module.head.bias + 1)),
        lambda module: setattr(module, "norm", copy.deepcopy(module.norm)),
        lambda module: delattr(module.head, "bias"),
    ):
        mirror = Mirror(client, "model", on_meta(), device=where)
        change(mirror.module)
        publish()
        for step in (mirror.refresh, mirror.sleep):
            with pytest.raises(RuntimeError, match="no longer in its Mirror's memory"):
                step()


def test_a_refresh_under_autocast_leaves_no_old_cast(client, publish, where):
    publish()
    mirror = Mirror(client, "model", on_meta(), device=where)
    model, tokens = publish().to(where), TOKENS.to(where)
    with torch.no_grad(), torch.autocast(where):
        mirror.module(tokens)
        assert mirror.refresh() and torch.equal(mirror.module(tokens), model(tokens))


@pytest.mark.parametrize("make", [Model, on_meta])
def test_a_module_keeps_its_parameters_for_an_optimizer_that_has_them(client, publish, where, make):
    model, module = publish(), make()
    module.norm.requires_grad_(False)
    optimizer = torch.optim.SGD(module.parameters(), 0.1)
    mirror = Mirror(client, "model", module, device=where)
    module(TOKENS.to(where)).sum().backward()
    optimizer.step()
    assert not agrees(mirror, model, where) and module.norm.weight.grad is None


def test_a_backward_pass_across_a_sleep_raises(client, publish, where):
    publish()
    mirror = Mirror(client, "model", on_meta(), device=where)
    loss = mirror.module(TOKENS.to(where)).sum()
    mirror.sleep()
    with pytest.raises(RuntimeError, match=r"modified by an inplace operation|asleep"):
        loss.backward()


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


def ignore(*_):
    pass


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


def test_a_state_dict_is_refused_for_attributes_that_it_would_leave_wrong(client):
    client.store["model"] = nn.Linear(2, 2).state_dict()
    for make, complaint in (
        (lambda layer: [layer.weight.detach().t()], "extra is a view of a weight"),
        (lambda _: torch.eye(2, device="meta"), "extra is on the meta device"),
    ):
        module = nn.Linear(2, 2)
        module.extra = make(module)
        with pytest.raises(ValueError, match=complaint):
            Mirror(client, "model", module, device="cpu")


@pytest.mark.parametrize("is_asleep", [False, True])
def test_a_version_with_another_overlap_or_a_new_hook_is_refused_before_any_copy(client, is_asleep):
    def published(start=2, is_hooked=False):
        model = nn.Linear(4, 4)
        model.part = nn.Parameter(torch.rand(2, 4) if start is None else model.weight.detach()[start : start + 2])
        if is_hooked:
            model.register_forward_hook(ignore)
        share_module(client, "model", model)
        return model

    published()
    mirror, model = Mirror(client, "model", device="cpu"), published()
    assert mirror.refresh()
    if is_asleep:
        mirror.sleep()
    for changes, complaint in ({"start": None}, "tied"), ({"start": 1}, "tied"), ({"is_hooked": True}, "forward hook"):
        published(**changes)
        with pytest.raises(ValueError, match=complaint):
            mirror.refresh()
    mirror.wake()
    assert torch.equal(mirror.module.weight, model.weight)


@pytest.mark.parametrize("step", ["sleep", "wake"])
def test_ctrl_c_at_any_line_of_a_sleep_or_a_wake_is_mended_by_the_next(client, step):
    def interrupt(frame, event, _):
        if event == "line" and next(lines) == chosen:
            raise KeyboardInterrupt
        return interrupt if frame.f_code.co_name in (step, "set_barred", "_fall_asleep") else None

    share_module(client, "model", model := Model())
    mirror = Mirror(client, "model", device="cpu")
    for chosen in itertools.count():
        lines = itertools.count()
        if step == "wake":
            mirror.sleep()
        with contextlib.suppress(KeyboardInterrupt), torch.enable_grad():
            sys.settrace(interrupt)
            getattr(mirror, step)()
        sys.settrace(None)
        mirror.wake()
        assert agrees(mirror, model) and not mirror.asleep
        if next(lines) <= chosen:
            break
    assert chosen > 40


def test_a_child_that_is_forked_beside_another_threads_step_finds_the_mirror_whole(client, publish, monkeypatch):
    def slowly(pairs, device):
        monkeypatch.undo()
        has_begun.set()
        time.sleep(0.2)
        _versions.copy_all(pairs, device)

    def check():
        torch.set_num_threads(1)
        signal.alarm(30)
        assert agrees(mirror, model) and not mirror.refresh()
        mirror.sleep()

    publish()
    mirror, has_begun, model = Mirror(client, "model", on_meta(), device="cpu"), threading.Event(), publish()
    monkeypatch.setattr(_versions, "copy_all", slowly)
    (thread := threading.Thread(target=mirror.refresh)).start()
    assert has_begun.wait(30)
    assert succeeds(in_a_child(check))
    thread.join()


def test_it_works_under_inference_mode(client, publish, where):
    publish()
    with torch.inference_mode():
        mirror = Mirror(client, "model", Model(), device=where)
        model = publish()
        assert mirror.refresh()
        mirror.sleep()
    mirror.wake()
    assert agrees(mirror, model, where)


@pytest.mark.parametrize("fullgraph", [False, True])
def test_compiled_code_stays_valid_and_raises_while_asleep(client, publish, fullgraph):
    runs = []

    def backend(graph, _):
        return lambda *arguments: (runs.append(graph), graph(*arguments))[1]

    torch.compiler.reset()
    model = publish()
    mirror = Mirror(client, "model", on_meta(), device="cpu")
    compiled = torch.compile(mirror.module, backend=backend, fullgraph=fullgraph)
    assert agrees(mirror, model, module=compiled)
    mirror.sleep()
    with pytest.raises(Exception, match="Mirror is asleep"):
        compiled(TOKENS)
    mirror.wake()
    assert agrees(mirror, model, module=compiled)
    model = publish()
    assert mirror.refresh() and agrees(mirror, model, module=compiled)
    assert len(runs) == 3 and len(set(runs)) == 1


def private_bytes(field="RssAnon"):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def sleep_and_wake_with_no_room(client):
    mirror = Mirror(client, "model", device="cpu")
    awake, limits = private_bytes(), resource.getrlimit(resource.RLIMIT_DATA)
    mirror.sleep()
    assert awake - private_bytes() > 62 * MiB
    resource.setrlimit(resource.RLIMIT_DATA, (private_bytes("VmData") + 32 * MiB, limits[1]))
    with pytest.raises(ipcmem.PoolExhausted, match="a mirror needs 64 MiB"):
        mirror.wake()
    with pytest.raises(RuntimeError, match="asleep"):
        mirror.module(TOKENS)
    resource.setrlimit(resource.RLIMIT_DATA, limits)
    mirror.wake()
    assert mirror.module(TOKENS).numpy().min() == 3 and not mirror.asleep
    del mirror
    assert awake - private_bytes() > 62 * MiB


def test_sleep_gives_the_memory_back_and_a_wake_without_any_sleeps_on(client, children):
    share_module(client, "model", nn.Embedding.from_pretrained(torch.full((4096, 4096), 3.0)))
    finish(children.start(sleep_and_wake_with_no_room, client))


def test_refresh_waits_for_a_version_and_lets_other_threads_in(client, publish):
    publish()
    mirror, results = Mirror(client, "model", on_meta(), device="cpu"), []
    assert not mirror.refresh(timeout=0.05)
    (thread := threading.Thread(target=lambda: results.append(mirror.refresh(timeout=None)))).start()
    mirror.sleep()
    mirror.wake()
    model = publish()
    thread.join()
    assert results == [True] and agrees(mirror, model)


def test_a_forked_child_has_a_mirror_of_its_own(client, publish):
    def change():
        torch.set_num_threads(1)
        other = publish()
        assert mirror.refresh() and agrees(mirror, other)
        mirror.sleep()

    model = publish()
    mirror = Mirror(client, "model", on_meta(), device="cpu")
    assert succeeds(in_a_child(change)) and agrees(mirror, model)


def test_it_follows_across_a_restart(mortal):
    client = ipcmem.connect(mortal.address)
    share_module(client, "model", Model())
    mirror = Mirror(client, "model", device="cpu")
    mirror.sleep()
    restart(mortal)
    share_module(client, "model", model := Model())
    assert mirror.refresh()
    mirror.wake()
    assert agrees(mirror, model)


def hold_a_mirror(pipe, client, where, is_asleep):
    mirror = Mirror(client, "model", device=where)
    if is_asleep:
        mirror.sleep()
    pipe.send(mirror.version)
    linger()


@pytest.mark.parametrize("is_asleep", [False, True])
def test_a_killed_mirror_leaks_nothing(client, host, children, where, is_asleep):
    version = share_module(client, "model", Model())
    worker, pipe = children.talk(hold_a_mirror, client, where, is_asleep)
    assert receive(pipe) == version
    client.store.clear()
    assert host.stats().used
    kill(worker)
    wait_until(lambda: not host.stats().used)


def die_before_naming_the_copy(client):
    from ipcmem.client import store

    store.fences_in = lambda _: os.kill(os.getpid(), signal.SIGKILL)
    share_module(client, "model", Model())


def test_a_publisher_that_dies_in_mid_update_leaves_the_old_version(client, host, children):
    share_module(client, "model", model := Model())
    mirror, used = Mirror(client, "model", device="cpu"), host.stats().used
    (publisher := children.start(die_before_naming_the_copy, client)).join()
    assert publisher.exitcode == -signal.SIGKILL and not mirror.refresh()
    assert agrees(mirror, model) and agrees(Mirror(client, "model", device="cpu"), model)
    wait_until(lambda: host.stats().used == used)
