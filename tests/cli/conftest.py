import os
import pty
import select
import signal
from contextlib import ExitStack, suppress

import pytest

from tests.support.daemon import DEADLINE, start_command, wait_until, write_manifest

MANIFEST = """
agents:
  desk:
    model: {identifier: "openai:desk", base_url: "${UPSTREAM_URL}"}
    tools:
      - shop.find_order
      - shop.noisy
      - shop.slow
      - {import_path: shop.refund, requires_confirmation: true}
  echo:
    model: scripted
server:
  drain_timeout: 600
"""


@pytest.fixture
def config(tmp_path):
    return write_manifest(tmp_path, MANIFEST)


class Screen:
    """`agentpool` on a pseudo-terminal."""

    def __init__(self, *args):
        self._terminal, device = pty.openpty()
        with os.fdopen(device, "r+b", buffering=0) as stream:
            self.process = start_command(args, stdin=stream, stdout=stream, stderr=stream)
        self._shown = b""
        self._seen = 0

    @property
    def text(self):
        with suppress(OSError):  # the process has closed its end
            while select.select([self._terminal], [], [], 0)[0] and (more := os.read(self._terminal, 65536)):
                self._shown += more
        return self._shown.decode(errors="replace")

    def expect(self, text):
        """Wait for `text` to appear after whatever was expected last."""
        wait_until(lambda: self.process.poll() is not None or text in self.text[self._seen :])
        assert text in self.text[self._seen :], self.text
        self._seen = self.text.index(text, self._seen) + len(text)

    def answer(self, prompt, line):
        self.expect(prompt)
        os.write(self._terminal, f"{line}\n".encode())

    def ctrl_c(self):
        self.process.send_signal(signal.SIGINT)

    def wait(self):
        status = self.process.wait(DEADLINE)
        assert "Traceback" not in self.text
        return status

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self._terminal)


@pytest.fixture
def on_terminal():
    def start(*args):
        screen = Screen(*args)
        stack.callback(screen.close)
        return screen

    with ExitStack() as stack:
        yield start
