"""OpenCode's real terminal UI, in a tmux server of its own."""

import subprocess
import tempfile
import time
from contextlib import contextmanager

from tests.support.daemon import DEADLINE
from tests.support.folders import socket_folder
from tests.support.opencode import offline_env, program
from tests.support.programs import require


class Terminal:
    def __init__(self, socket, env):
        self._command = [require("tmux", "it holds the terminal UI"), "-u", "-f", "/dev/null", "-S", socket]
        self._env = env

    def tmux(self, *args):
        done = subprocess.run(
            [*self._command, *args], env=self._env, capture_output=True, encoding="utf-8", timeout=DEADLINE
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    @property
    def screen(self):
        return self.tmux("capture-pane", "-p")

    def press(self, *keys):
        self.tmux("send-keys", *keys)

    def enter(self, text):
        self.tmux("send-keys", "-l", text)
        self._wait(lambda screen: text[-12:] in "".join(screen.replace("┃", "").split()) or text in screen, text)
        self.press("Enter")

    def see(self, *texts):
        return self._wait(lambda screen: all(text in screen for text in texts), texts)

    def lose_sight_of(self, text):
        return self._wait(lambda screen: text not in screen, f"the end of {text}")

    def _wait(self, is_ready, wanted):
        end = time.monotonic() + DEADLINE
        while not is_ready(screen := self.screen):
            assert time.monotonic() < end, f"waited in vain for {wanted} on:\n{screen}"
            time.sleep(0.1)
        return screen


@contextmanager
def attach(home, *args):
    with tempfile.TemporaryDirectory(dir=socket_folder()) as folder:
        terminal = Terminal(f"{folder}/tmux", offline_env(home))
        terminal.tmux("new-session", "-d", "-x", "110", "-y", "50", "-c", str(home), program(), "attach", *args)
        try:
            yield terminal
        finally:
            terminal.tmux("kill-server")
