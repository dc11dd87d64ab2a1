import os

import pytest

from agentpool.models.wire import StreamTap


@pytest.fixture(autouse=True)
def no_ambient_network_settings(monkeypatch):
    for name in list(os.environ):
        if name.lower().endswith("_proxy") or name.startswith("SSL_CERT_"):
            monkeypatch.delenv(name)


@pytest.fixture
def short_way(monkeypatch):
    """The (kind, text) of every piece that went straight from the socket to the listener."""
    pieces, foretell = [], StreamTap.foretell

    def noting(tap, kind, text):
        pieces.append((kind, text))
        foretell(tap, kind, text)

    monkeypatch.setattr(StreamTap, "foretell", noting)
    return pieces
