"""Versions, modules and uses that a mirror refuses, and leaves as they were."""

import copy
import io
import pickle
import signal

import pytest

import ipcmem
from tests.support import python
from tests.torch.mirrors.model import TOKENS, Model, addresses, agrees, ignore, nn, on_meta, torch

# isort: split
from ipcmem.torch import Mirror, share_module
from tests.torch.module_kinds import ExtraState, X


def test_a_backward_pass_across_a_refresh_raises(client, publish, where):
    publish()
    mirror = Mirror(client, "model", on_meta(), device=where)
    loss = mirror.module(TOKENS.to(where)).sum()
    publish()
    mirror.refresh()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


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


def test_a_backward_pass_across_a_sleep_raises(client, publish, where):
    publish()
    mirror = Mirror(client, "model", on_meta(), device=where)
    loss = mirror.module(TOKENS.to(where)).sum()
    mirror.sleep()
    with pytest.raises(RuntimeError, match=r"modified by an inplace operation|asleep"):
        loss.backward()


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
