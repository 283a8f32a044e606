import threading

import pytest

from tests.support import PATIENCE


@pytest.fixture
def serve_here(client):
    """Serves on a thread until the test has ended."""
    serving = []

    def start(service, function, **options):
        thread = threading.Thread(target=service.serve, args=(function,), kwargs=options, daemon=True)
        serving.append((service, thread))
        thread.start()
        return service

    yield start
    while serving:
        service, thread = serving.pop()
        service.shutdown()
        thread.join(PATIENCE)
        assert not thread.is_alive()
