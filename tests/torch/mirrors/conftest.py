import pytest


@pytest.fixture(autouse=True)
def empty_store(client):
    yield
    client.store.clear()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def where(request):
    return request.param


@pytest.fixture(params=["module", "state dict"])
def publish(request, client):
    """Stores a model, a new one by default, and returns it."""
    from ipcmem.torch import share_module
    from tests.torch.mirrors.model import Model

    def publish(model=None, pool=None):
        model = model or Model()
        if request.param == "module":
            share_module(client, "model", model, pool=pool)
        else:
            client.store.put("model", model.state_dict(), pool=pool)
        return model

    return publish
