import copy
import io
import pickle
import sys
import threading
import types
import warnings

import pytest

import ipcmem
from tests.support import finish, receive

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402

from ipcmem.torch import load_module, share_module  # noqa: E402
from tests.torch.module_kinds import (  # noqa: E402
    KINDS,
    UNPICKLABLE,
    Attributes,
    ExtraState,
    HiddenState,
    Image,
    X,
    net,
    observed,
)

pytestmark = [  # torch has deprecated much of what people still have
    pytest.mark.filterwarnings(f"ignore:{text}")
    for text in ("(?s).*deprecated", ".*reduce_range", ".*Converting a tensor", ".*torch.tensor results")
]

POOLS = ["host", pytest.param("cuda:0", marks=pytest.mark.gpu)]


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = torch.nn.Embedding(50, 32), torch.nn.Linear(32, 50)
        self.head.weight = self.embed.weight
        self.register_buffer("scale", torch.rand(32), persistent=False)

    def forward(self, tokens):
        return self.head(self.embed(tokens) * self.scale)


@pytest.fixture
def model(client):
    yield Model().eval()
    client.store.clear()


def run_shared(pipe, client, skeleton):
    with torch.device("meta"):
        own = Model() if skeleton else None
    model = load_module(client, "model", own, timeout=60)
    assert model.head.weight is model.embed.weight and isinstance(model.head.weight, torch.nn.Parameter)
    assert all(ipcmem.buffer_of(tensor).readonly for tensor in [*model.parameters(), model.scale])
    assert "scale" not in model.state_dict()
    pipe.send(model(torch.arange(5, device=model.scale.device)).tolist())


@pytest.mark.parametrize("skeleton", [False, True])
@pytest.mark.parametrize("pool", POOLS)
def test_a_module_arrives_with_tied_weights_and_every_buffer(client, model, children, pool, skeleton):
    worker, pipe = children.talk(run_shared, client, skeleton)
    share_module(client, "model", model, pool=pool)
    where = "cpu" if pool == "host" else pool
    assert receive(pipe) == model.to(where)(torch.arange(5, device=where)).tolist()
    finish(worker)
    assert client.pool(pool).stats().used < 2 * model.head.weight.nbytes


def test_a_module_that_does_not_match_is_left_untouched(client, model):
    share_module(client, "model", model)
    other = Model()
    other.head, other.extra = torch.nn.Linear(32, 7), torch.nn.Parameter(torch.ones(1))
    before = other.embed.weight
    with pytest.raises(ValueError, match=r"extra is not shared; head.weight has shape \(7, 32\) here"):
        load_module(client, "model", other)
    assert other.embed.weight is before
    with pytest.raises(TimeoutError):
        load_module(client, "absent")


def test_a_module_that_does_not_pickle_still_shares_its_weights(client, model):
    model.hook = lambda: None
    share_module(client, "model", model)
    with pytest.raises(TypeError, match="pass it in"):
        load_module(client, "model")
    assert torch.equal(load_module(client, "model", Model()).scale, model.scale)


@pytest.mark.parametrize("own_module", [False, True])
@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_an_lstms_weights_stay_flat_and_shared(client, model, where, own_module):
    lstm, inputs = torch.nn.LSTM(64, 128, 2).to(where).eval(), torch.rand(5, 3, 64, device=where)
    share_module(client, "lstm", lstm)
    loaded = load_module(client, "lstm", torch.nn.LSTM(64, 128, 2, device="meta") if own_module else None)
    loaded.flatten_parameters()
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("error")  # cuDNN warns of weights that it must copy at each call
        assert torch.allclose(loaded(inputs)[0], lstm(inputs)[0], atol=1e-5)
        twin = copy.deepcopy(loaded)
        twin.flatten_parameters()
        assert torch.allclose(twin(inputs)[0], lstm(inputs)[0], atol=1e-5)
    assert all(ipcmem.buffer_of(weight).readonly for weight in loaded.parameters())


@pytest.mark.parametrize("pool", POOLS)
def test_weights_that_live_in_a_pool_are_copied_too(client, pool):
    share_module(client, "live", original := Model(), pool=pool)
    live = load_module(client, "live", writable=True)
    share_module(client, "best", live)
    for weight in live.parameters():
        weight.data.fill_(9)
    best = load_module(client, "best")
    client.store.clear()
    assert best.head.weight is best.embed.weight and best.head.weight.device == live.head.weight.device
    assert all(torch.equal(a.cpu(), b) for a, b in zip(best.parameters(), original.parameters(), strict=True))


@pytest.fixture
def share(client):
    yield lambda module, **options: share_module(client, "m", module, **options) and module
    client.store.clear()


def on_meta(build):
    with torch.device("meta"):
        return build()


def is_shared(tensor):
    try:
        return ipcmem.buffer_of(tensor) is not None
    except ValueError:
        return False


def output(module):
    result = module(X)
    return result[0] if isinstance(result, tuple) else result


def holdings(module):
    """Everything in each layer, by identity."""
    return [
        (name, key, id(value), [id(each) for each in value.values()] if isinstance(value, dict) else None)
        for name, layer in module.named_modules()
        for key, value in vars(layer).items()
    ]


def check_refused(client, built, match, error=ValueError):
    expected = output(built)
    kept, before = [dict(vars(layer)) for layer in built.modules()], holdings(built)  # so that no id is used again
    with pytest.raises(error, match=match):
        load_module(client, "m", built)
    assert holdings(built) == before and kept
    assert torch.equal(output(built), expected)


def store_as_released(client, module):
    tensors = dict([*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)])
    names, handles = {id(tensor): name for name, tensor in tensors.items()}, {}

    class Pickler(pickle.Pickler):
        def persistent_id(self, obj):
            if isinstance(obj, ipcmem.Buffer):
                handles[id(obj)] = obj
                return id(obj)
            return names.get(id(obj))

    try:
        Pickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(module)
        skeleton = file.getvalue()
    except (pickle.PickleError, AttributeError, TypeError, RuntimeError) as error:
        skeleton = str(error)
    client.store["m"] = {"tensors": tensors, "skeleton": skeleton} | ({"handles": handles} if handles else {})


def check_same(loaded, expected):
    assert torch.equal(output(loaded), expected)
    assert all(map(is_shared, loaded.parameters()))


@pytest.mark.parametrize("kind", KINDS | UNPICKLABLE)
def test_a_built_module_computes_what_the_shared_one_did_each_time_it_is_loaded(client, share, kind):
    build = (KINDS | UNPICKLABLE)[kind]
    built = build()
    for writable in (False, True, False):
        expected = output(original := build().eval())
        share(original)
        assert load_module(client, "m", built, writable=writable) is built
        check_same(built, expected)


@pytest.mark.parametrize("kind", KINDS)
def test_a_module_that_nobody_built_computes_what_the_shared_one_did(client, share, kind):
    expected = output(original := KINDS[kind]().eval())
    share(original)
    check_same(loaded := load_module(client, "m"), expected)
    share(loaded)
    check_same(load_module(client, "m", KINDS[kind]()), expected)


@pytest.mark.parametrize("kind", ["attributes", "extra state", "tensordict", "old weight norm", "weight norm", "gru"])
def test_nothing_stays_on_the_meta_device(client, share, kind):
    build = (KINDS | UNPICKLABLE)[kind]
    original = share(build().eval())
    check_same(load_module(client, "m", on_meta(build)), output(original))


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind not in ("script int8", "script inside")])
def test_a_value_of_the_last_release_still_loads(client, share, kind):
    expected = output(original := KINDS[kind]().eval())
    store_as_released(client, original)
    has_skeleton = isinstance(client.store["m"]["skeleton"], bytes)
    built = KINDS[kind]()
    check_same(load_module(client, "m", built if has_skeleton else built.eval()), expected)
    if has_skeleton:
        check_same(load_module(client, "m"), expected)


def test_the_last_releases_handles_still_load(client, share):
    (original := nn.Identity()).table = client.pool("host").copy_from([1.0, 2.0])
    store_as_released(client, original)
    for built in (None, nn.Identity()):
        assert load_module(client, "m", built).table.numpy().tolist() == [1, 2]


@pytest.mark.parametrize(
    "kind", ["tensordict", "pruned", "gru", "weight norm", "attributes", "extra state", "static int8"]
)
def test_an_old_value_with_no_skeleton_loads_only_if_its_tensors_are_all_the_state(client, share, kind):
    build = (KINDS | UNPICKLABLE)[kind]
    (original := build().eval()).lock = threading.Lock()
    store_as_released(client, original)
    if kind in ("attributes", "extra state", "static int8"):
        check_refused(client, build().eval(), "share it again")
    else:
        check_same(load_module(client, "m", build().eval()), output(original))


def test_an_old_value_with_no_skeleton_warns_that_dropout_stays_on(client, share):
    store_as_released(client, scaled(net().eval(), 2))
    with pytest.warns(UserWarning, match="stays in training mode"):
        load_module(client, "m", net())


def test_each_layer_gets_its_own_mode(client, share):
    (original := net(nn.Dropout(), nn.Dropout()).eval())[2].train()
    share(original)
    (built := net(nn.Dropout(), nn.Dropout()))[2].eval()
    assert [layer.training for layer in load_module(client, "m", built).modules()] == [False, False, False, True, False]


def test_batch_norm_is_not_switched_to_training_on_read_only_buffers(client, share):
    share(net(nn.BatchNorm1d(8)))
    check_refused(client, built := net(nn.BatchNorm1d(8)).eval(), "training mode")
    load_module(client, "m", built, writable=True)(X)
    assert client.store["m"]["tensors"]["1.num_batches_tracked"] == 1


@pytest.mark.parametrize("is_tied", [False, True])
def test_weights_are_tied_as_the_shared_ones_were(client, share, is_tied):
    original, built = net().eval(), net()
    tied = original if is_tied else built
    tied[-1].weight = tied[0].weight
    share(original)
    check_same(load_module(client, "m", built), output(original))
    assert (built[0].weight is built[-1].weight) == is_tied


def test_what_a_built_module_cached_of_its_own_weights_is_dropped(client, share):
    original = share(Attributes())
    output(built := Attributes())
    check_same(load_module(client, "m", built), output(original))


class Scaled(nn.Module):
    scale = 1

    def forward(self, x):
        return x * self.scale + getattr(self, "shift", 0)


def test_a_setting_that_only_the_built_module_has_goes_and_its_users_note_stays(client, share):
    share(Scaled())
    vars(built := Scaled()).update(scale=3, shift=1, note="mine")
    assert torch.equal(load_module(client, "m", built)(X), X) and built.note == "mine"


def test_a_buffer_that_has_grown_is_restored(client, share):
    (original := observed())(X)
    share(original)
    assert torch.equal(load_module(client, "m", observed())[1].min_val, original[1].min_val)


def test_state_is_shared_and_other_tensors_are_the_readers_own(client, share):
    original = nn.Sequential(ExtraState(), Attributes())
    original[1].first = original[1].shift[:1]
    share(original)
    for built in (None, nn.Sequential(ExtraState(), Attributes())):
        loaded = load_module(client, "m", built, writable=True)
        assert is_shared(loaded[0].table) and loaded[1].transposed.data_ptr() == loaded[1].weight.data_ptr()
        assert torch.equal(loaded[1].shift, original[1].shift)
        loaded[1].shift.fill_(5)
        assert loaded[1].first == 5


def scaled(layer, factor):
    layer.scale = lambda x: x * factor
    return layer


def hooked(layer, factor):
    layer.register_forward_hook(lambda layer, inputs, result: result * factor)
    return layer


def with_options(gain):
    (layer := nn.ReLU()).options = types.SimpleNamespace(gain=gain, lock=threading.Lock())
    return layer


def captured(layer):
    weight = layer.weight
    layer.project = lambda x: x @ weight
    return layer


def in_order(*names):
    module = nn.Sequential()
    for name in names:
        module.add_module(name, getattr(nn, name)())
    return module


def frozen():
    return torch.jit.freeze(torch.jit.script(net().eval()))


DIFFERENCES = {
    "1.eps is 0.1 here and 1e-05 there": lambda: (nn.LayerNorm(8), nn.LayerNorm(8, eps=0.1)),
    "1.p is 0.1 here and 0.5 there": lambda: (nn.Dropout(), nn.Dropout(0.1)),
    "1.batch_first is": lambda: (nn.RNN(8, 8), nn.RNN(8, 8, batch_first=True)),
    "GELU here and a .*ReLU there": lambda: (nn.ReLU(), nn.GELU()),
    "layer 1.Tanh is not in the module": lambda: (in_order("ReLU", "Tanh"), in_order("ReLU")),
    "other code, constants or order": lambda: (in_order("ReLU", "Tanh"), in_order("Tanh", "ReLU")),
    "layer 1.2 is layer 1.1 here": lambda: (net(nn.PReLU(), nn.PReLU()), net(*[nn.PReLU()] * 2)),
    "1.bias is not in the module": lambda: (nn.Linear(8, 8), nn.Linear(8, 8, bias=False)),
    "1.scale differs": lambda: (scaled(nn.ReLU(), 2), scaled(nn.ReLU(), 3)),
    "1.options differs": lambda: (with_options(2), with_options(3)),
    "1.project differs": lambda: (captured(nn.Linear(8, 8)), captured(nn.Linear(8, 8))),
    "layer 1 lacks the forward hook": lambda: (hooked(nn.ReLU(), 2), hooked(nn.ReLU(), 3)),
    "layer 1 has other code": lambda: (torch.jit.script(nn.ELU(1.0)), torch.jit.script(nn.ELU(2.0))),
    "layer 1 has other code, constants": lambda: (frozen(), frozen()),
}


@pytest.mark.parametrize("message", DIFFERENCES)
def test_a_module_that_would_compute_something_else_is_refused_and_left_as_it_was(client, share, message):
    there, here = DIFFERENCES[message]()
    share(nn.Sequential(nn.Linear(8, 8), there).eval())
    check_refused(client, nn.Sequential(nn.Linear(8, 8), here).eval(), message)


def test_the_same_lambdas_and_hooks_load_and_the_readers_own_hook_stays(client, share):
    original, built = (hooked(scaled(net(), 2), 3).eval() for _ in range(2))
    share(original)
    calls = []
    built[0].register_forward_hook(lambda *_: calls.append(1))
    check_same(load_module(client, "m", built), output(original))
    assert calls == [1]


@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
def test_a_load_that_fails_half_way_changes_nothing(client, share, error):
    def fail(layer, _):
        layer.added, layer.note = nn.ReLU(), "half"
        raise error("half-way")

    def build():
        return net(HiddenState(), ExtraState(), Attributes(), KINDS["dynamic int8"](), torch.jit.script(net())).eval()

    share(build())
    (built := build())[-1].register_load_state_dict_post_hook(fail)
    output(built)
    check_refused(client, built, "half-way", error)


def test_a_compiled_module_loads_into_a_plain_one_and_the_reverse(client, share):
    compiled = torch.compile(net().eval(), backend="eager")
    before = output(share(compiled))
    check_same(load_module(client, "m", net()), before)
    check_same(load_module(client, "m"), before)
    original = share(net().eval())
    check_same(load_module(client, "m", compiled), output(original))


def test_a_class_from_the_sharers_script_is_found_beside_the_readers_layers(client, share, monkeypatch):
    with monkeypatch.context() as patch:
        for cls in (Attributes, Image):
            patch.setattr(cls, "__module__", "__main__")
            patch.setattr(sys.modules["__main__"], cls.__name__, cls, raising=False)
        (original := Attributes()).kind = Image
        share(original)
    assert load_module(client, "m", Attributes()).kind is Image


def test_a_lazy_module_that_was_never_called_is_not_shared(share):
    with pytest.raises(ValueError, match="weight is lazy"):
        share(nn.LazyLinear(8))


def test_a_hugging_face_model_loads_into_one_built_on_meta(client, share, monkeypatch):
    monkeypatch.setitem(sys.modules, "kernels", None)  # or transformers takes the one here for the package
    transformers = pytest.importorskip("transformers")

    def build(**options):
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        config = transformers.LlamaConfig(vocab_size=32, tie_word_embeddings=True, **sizes, **options)
        return transformers.LlamaForCausalLM(config)

    original, tokens = build(name_or_path="somewhere").eval(), torch.arange(6)[None]
    expected = original(tokens).logits
    share(original)
    loaded = load_module(client, "m", on_meta(build))
    assert torch.equal(loaded(tokens).logits, expected) and loaded.config is loaded.model.config
    assert all(map(is_shared, [*loaded.parameters(), *loaded.buffers()]))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["attributes", "extra state", "a hook that writes", "tensordict", "script", "gru"])
def test_cuda_weights_load_without_a_copy_or_a_write(client, share, kind):
    def build():
        with torch.device("cuda"):
            return KINDS[kind]()

    built, x = build(), X.cuda()
    for _ in range(2):
        original = share(build().eval())
        for loaded in (load_module(client, "m", built), load_module(client, "m")):
            torch.testing.assert_close(loaded(x), original(x))
            assert all(weight.is_cuda and ipcmem.buffer_of(weight).readonly for weight in loaded.parameters())
