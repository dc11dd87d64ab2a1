"""The real OpenCode program, set up so that it talks only to loopback.

    env = offline_env(tmp_path)                            for `attach`, `run --attach` and `generate`
    env = offline_env(tmp_path, provider_url=upstream.url) for `acp` and `serve`, which need a model: it is called `m`
    run_opencode(tmp_path, "run", "--attach", url, "hi"), or start `program()` yourself
    openapi_document()                                     what this version says that its server does

No switch stops two of its downloads: ripgrep, unless `rg` is on the PATH, and the terminal UI's grammars for
highlighted code. So `offline_env` requires `rg`, and tests show the UI only plain text and `.txt` files. Should it
try one anyway, its proxy for every host but 127.0.0.1 is a port of ours that refuses all connections.
"""

import atexit
import json
import platform
import socket
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

from tests.support.daemon import DEADLINE, child_env
from tests.support.programs import NODE_FOLDER, require

_CACHE = Path(__file__).parents[2] / ".cache"
_SWITCHED_OFF = (
    "MODELS_FETCH",
    "AUTOUPDATE",
    "LSP_DOWNLOAD",
    "DEFAULT_PLUGINS",
    "CLAUDE_CODE",
    "EXTERNAL_SKILLS",
    "PROJECT_CONFIG",
    "SHARE",
)


def program():
    """The native binary: the package's own launcher needs an install script, which npm is told not to run."""
    machine = {"x86_64": "x64", "aarch64": "arm64"}.get(platform.machine(), platform.machine())
    binary = NODE_FOLDER / "node_modules" / f"opencode-{sys.platform}-{machine}" / "bin" / "opencode"
    return require(binary, "scripts/test installs the npm clients")


def offline_env(home, *, provider_url=None):
    """The whole environment for the program, which then keeps all its files under `home`."""
    require("rg", "without ripgrep, OpenCode would download it")
    folders = {f"XDG_{kind.upper()}_HOME": str(home / kind) for kind in ("config", "data", "cache", "state")}
    # Nothing switches off the background install of its plugin package; this makes that look done.
    settings = home / "config" / "opencode"
    (settings / "node_modules").mkdir(parents=True, exist_ok=True)
    (settings / "package-lock.json").write_text('{"packages":{"":{"dependencies":{"@opencode-ai/plugin":"*"}}}}')
    config = {"autoupdate": False, "share": "disabled", "lsp": False, "formatter": False}
    if provider_url:
        provider = {
            "npm": "@ai-sdk/openai-compatible",
            "options": {"baseURL": provider_url, "apiKey": "x"},
            "models": {"m": {"name": "Mock", "limit": {"context": 100_000, "output": 4_000}}},
        }
        config |= {"enabled_providers": ["mock"], "model": "mock/m", "small_model": "mock/m"}
        config |= {"permission": {"bash": "ask"}, "provider": {"mock": provider}}
    switches = {f"OPENCODE_DISABLE_{name}": "1" for name in _SWITCHED_OFF}
    switches |= {"OPENCODE_PURE": "1", "OPENCODE_CONFIG_CONTENT": json.dumps(config)}
    proxies = {"HTTP_PROXY": _dead_end(), "HTTPS_PROXY": _dead_end(), "NO_PROXY": "127.0.0.1"}
    return child_env({"HOME": str(home), **folders, **switches, **proxies})


@cache
def _dead_end():
    """The URL of a port that this process holds without listening on it."""
    held = socket.socket()
    held.bind(("127.0.0.1", 0))
    atexit.register(held.close)
    return f"http://127.0.0.1:{held.getsockname()[1]}"


def run_opencode(home, *args, stdout=subprocess.PIPE):
    """Run `opencode ARGS` in `home` to its end, and return the `CompletedProcess` with text output."""
    return subprocess.run(
        [program(), *map(str, args)],
        env=offline_env(home),
        cwd=home,
        stdin=subprocess.DEVNULL,  # it would wait for an open pipe to close
        stdout=stdout,
        stderr=subprocess.PIPE,
        encoding="utf-8",
        timeout=DEADLINE,
    )


@cache
def openapi_document():
    """Generated once for each version of the program, and kept in `.cache/`."""
    version = json.loads((Path(program()).parents[1] / "package.json").read_text())["version"]
    kept = _CACHE / f"opencode-{version}-openapi.json"
    if not kept.exists():
        _CACHE.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=_CACHE) as home, (Path(home) / "openapi.json").open("w") as file:
            done = run_opencode(Path(home), "generate", stdout=file)
            assert done.returncode == 0, done.stderr
            Path(file.name).replace(kept)
    return json.loads(kept.read_text(encoding="utf-8"))
