"""A headless Firefox, driven over WebDriver BiDi. Playwright can drive only its own build of Firefox."""

import json
import subprocess
from contextlib import contextmanager, suppress

from websockets.sync.client import connect

from tests.support.daemon import DEADLINE, child_env, free_port, is_listening, wait_until
from tests.support.programs import require

ENTER, HOME = "\ue007", "\ue011"
OFFLINE = {
    "network.dns.disabled": True,  # so that whatever the rest leave on finds no server
    "network.trr.mode": 5,
    "network.proxy.type": 0,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "app.normandy.enabled": False,
    "app.update.disabledForTesting": True,
    "browser.newtabpage.enabled": False,
    "browser.region.network.url": "",
    "browser.safebrowsing.downloads.enabled": False,
    "browser.safebrowsing.malware.enabled": False,
    "browser.safebrowsing.phishing.enabled": False,
    "browser.search.update": False,
    "datareporting.healthreport.uploadEnabled": False,
    "datareporting.policy.dataSubmissionEnabled": False,
    "datareporting.usage.uploadEnabled": False,
    "dom.push.connection.enabled": False,
    "extensions.getAddons.cache.enabled": False,
    "extensions.systemAddon.update.enabled": False,
    "extensions.update.enabled": False,
    "media.gmp-manager.updateEnabled": False,
    "services.settings.server": "data:,#remote-settings-dummy/v1",
    "toolkit.telemetry.enabled": False,
    "toolkit.telemetry.unified": False,
}


class BidiError(Exception):
    """Firefox refused a command."""


@contextmanager
def start_firefox(profile):
    program, port = require("firefox-esr", "a test of Studio drives it"), free_port()
    preferences = {**OFFLINE, "ui.prefersReducedMotion": 1}
    (profile / "user.js").write_text("".join(f'user_pref("{k}", {json.dumps(v)});\n' for k, v in preferences.items()))
    command = [
        program,
        "--headless",
        "--no-remote",
        "--profile",
        profile,
        f"--remote-debugging-port={port}",
        "about:blank",
    ]
    env = child_env({"HOME": str(profile), "MOZ_CRASHREPORTER_DISABLE": "1", "MOZ_REMOTE_SETTINGS_DEVTOOLS": "1"})
    with subprocess.Popen(command, env=env) as process:
        try:
            wait_until(lambda: is_listening(port))
            with connect(f"ws://127.0.0.1:{port}/session", proxy=None, open_timeout=DEADLINE) as socket:
                yield FirefoxTab(socket)
        finally:
            process.terminate()


class FirefoxTab:
    """Elements are named by a CSS selector and a part of their text. `errors` has those of the console."""

    def __init__(self, socket):
        self.errors = []
        self._socket = socket
        self._send("session.new", capabilities={})
        self._send("session.subscribe", events=["log.entryAdded"])
        self._context = self._send("browsingContext.getTree")["contexts"][0]["context"]

    def open(self, url):
        self._send("browsingContext.navigate", context=self._context, url=url, wait="complete")

    def find(self, selector, text=""):
        """Wait for an element, and return its reference."""
        among = f"[...document.querySelectorAll({json.dumps(selector)})]"
        script = f"{among}.find(it => it.checkVisibility() && it.textContent.includes({json.dumps(text)}))"

        def look():
            with suppress(BidiError):  # the document was replaced meanwhile
                target = {"context": self._context}
                reply = self._send("script.evaluate", expression=script, target=target, awaitPromise=False)
                return reply.get("result", {}).get("sharedId")

        return wait_until(look)

    def click(self, selector, text=""):
        origin = {"type": "element", "element": {"sharedId": self.find(selector, text)}}
        presses = ({"type": kind, "button": 0} for kind in ("pointerDown", "pointerUp"))
        self._act("pointer", [{"type": "pointerMove", "x": 0, "y": 0, "origin": origin}, *presses])

    def type(self, selector, keys):
        self.click(selector)
        self._act("key", [{"type": kind, "value": key} for key in keys for kind in ("keyDown", "keyUp")])

    def _act(self, device, actions):
        self._send(
            "input.performActions", context=self._context, actions=[{"type": device, "id": device, "actions": actions}]
        )

    def _send(self, method, **params):
        self._socket.send(json.dumps({"id": 1, "method": method, "params": params}))
        while (message := json.loads(self._socket.recv(DEADLINE)))["type"] == "event":
            if message["params"]["level"] == "error":
                self.errors.append(message["params"]["text"])
        if message["type"] == "error":
            raise BidiError(message["message"])
        return message["result"]
