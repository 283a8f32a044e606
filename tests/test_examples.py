"""Every program in client/, and every Python block of the README and the docs."""

import importlib.util
import re
import sys

import pytest
import two_nodes

from tests.support import ROOT, run, stop_all_under

gpu = pytest.mark.gpu
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


def example(name, *arguments, needs=(), env=None):
    for module in needs:
        if importlib.util.find_spec(module) is None:
            pytest.skip(f"needs {module}")
    return run(sys.executable, ROOT / "client" / name, *arguments, env=env, timeout=400).stdout


def test_no_program_goes_untested():
    source = (ROOT / "tests" / "test_examples.py").read_text()
    assert [path.name for path in (ROOT / "client").glob("*.py") if f'"{path.name}"' not in source] == []


def test_pipeline():
    assert example("pipeline.py") == "sum of all first pixels: 45\nbytes still in use: 0\n"


def test_asyncio_front_end():
    assert example("asyncio_front_end.py") == "200 of 200 replies right\n"


def test_cameras():
    lines = example("cameras.py").splitlines()[1:]
    assert lines == [
        "camera 1's frame 10 was rejected",
        "179 of 179 good frames right",
        "1 model killed, 1 frame given up",
    ]


@gpu
def test_plain_cuda_core():
    assert example("plain_cuda_core.py") == "hello from the daemon's pool\n"


@gpu
def test_cuda_core_kernels():
    assert example("cuda_core_kernels.py").startswith("5 of 5 results right")


@pytest.mark.timeout(420)
@pytest.mark.parametrize("where", ["the host", pytest.param("the GPU", marks=gpu)])
def test_video_pipeline(where):
    output = example("video_pipeline.py", "--seed", 1, needs=["cv2"], env=NO_GPU if where == "the host" else None)
    assert f"400 of 400 frames right, on {where}\n8 kills" in output and "\n0 bytes still in use" in output


@pytest.mark.timeout(420)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=gpu)])
def test_shared_model(device, request):
    offline = ["--from-config"] * (device != "cpu" or request.config.getoption("--offline"))
    output = example("shared_model.py", "--device", device, *offline, needs=["torch", "transformers"])
    assert "4 of 4 outputs are equal" in output and "replacement: equal True, read checkpoint False" in output
    assert 0.95 <= float(re.search(r"([\d.]+) copies", output)[1]) <= 1.2


@pytest.mark.timeout(420)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=gpu)])
def test_split_network(device):
    options = "--device", device, "--batches", 2, "--steps", 3, "--rounds", 1, "--size", 64
    output = example("split_network.py", *options, needs=["torch"], env={"OMP_NUM_THREADS": "2"})
    assert "24 of 24 outputs equal those of one process" in output


@pytest.mark.timeout(420)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=gpu)])
def test_taking_turns(device, request):
    offline = ["--from-config"] * (device != "cpu" or request.config.getoption("--offline"))
    output = example("taking_turns.py", "--device", device, *offline, needs=["torch", "transformers"])
    assert output.startswith("9 of 9 answers equal the originals'")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=gpu)])
def test_following_worker(device):
    output = example("following_worker.py", "--device", device, needs=["torch"])
    assert output == "10 of 10 answers equal the trainer's, from 10 different models\n"


@pytest.mark.timeout(420)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=gpu)])
def test_resuming_trainer(device):
    output = example("resuming_trainer.py", "--device", device, "--seed", 1, needs=["torch", "safetensors"])
    assert output.startswith("61 of 61 losses equal the undisturbed run's, after 4 kills")
    assert output.endswith("the last has the undisturbed run's state: True\n")


@pytest.mark.timeout(420)
def test_cached_photographs():
    output = example("cached_photographs.py", needs=["torch", "PIL", "skimage"])
    last_epochs = re.findall(r"job \d, epoch 3: (\d+)% right", output)
    assert len(last_epochs) == 2 and min(map(int, last_epochs)) > 60  # a guess gets 25
    assert 400 <= int(re.search(r"3200 samples were read, and (\d+) decoded", output)[1]) <= 800
    assert "the cache has 400 of 400 photographs" in output


@gpu
@pytest.mark.timeout(420)
def test_ray_weights():
    """On the CPU, ray_broadcasts.py runs it on the cluster that it has."""
    if why := two_nodes.why_no_namespace():
        pytest.skip(why)
    command = sys.executable, ROOT / "client" / "ray_weights.py", "--device", "cuda"
    lines = example("two_nodes.py", *command, needs=["ray", "torch"]).splitlines()
    assert "80 of 80 answers equal the trainer's, from 4 workers on 2 nodes" in lines
    assert lines.count("1 copy of the weights in a node's pool") == 2


def blocks():
    for page in ("README.md", *(f"docs/{name}.md" for name in ("guide", "models", "datasets", "calls", "moving"))):
        for number, code in enumerate(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)):
            yield pytest.param(code, id=f"{page}-{number}", marks=[gpu] * ('"cuda' in code))


@pytest.mark.parametrize("code", list(blocks()))
def test_a_documented_block_prints_what_its_comments_say(code, short_path, tmp_path):
    for library in ("torch", "jax", "joblib", "safetensors"):
        if library in code and importlib.util.find_spec(library) is None:
            pytest.skip(f"needs {library}")
    (tmp_path / "block.py").write_text(code)
    env = {"IPCMEM_TMPDIR": short_path, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    try:
        output = run(sys.executable, tmp_path / "block.py", env=env).stdout
    finally:
        stop_all_under(short_path)
    assert output and output.splitlines() == re.findall(r"print\(.*\)  # (.*)", code)
