import os

import pytest

from agentpool.models.lowlevel.stream_tap import StreamTap


@pytest.fixture(autouse=True)
def no_ambient_network_settings(monkeypatch):
    for name in list(os.environ):
        if name.lower().endswith("_proxy") or name.startswith("SSL_CERT_"):
            monkeypatch.delenv(name)


@pytest.fixture
def bypassed(monkeypatch):
    """The (kind, text) of every piece that went straight from the socket to the listener."""
    pieces, on_bypassed = [], StreamTap.on_bypassed

    def record(tap, kind, text):
        pieces.append((kind, text))
        on_bypassed(tap, kind, text)

    monkeypatch.setattr(StreamTap, "on_bypassed", record)
    return pieces
