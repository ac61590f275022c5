import threading

import pytest

import mmreplay
from mmreplay.viewer.reports import Reports
from mmreplay.viewer.server import Server


@pytest.fixture
def serve():
    """Starts the viewer on a store, and returns its server."""
    servers = []

    def start(path):
        servers.append(Server(Reports(mmreplay.open(path, "r"), path.name), 0))
        threading.Thread(target=servers[-1].serve_forever, args=[0.01], daemon=True).start()
        return servers[-1]

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()
