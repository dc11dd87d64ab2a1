import subprocess
import sys

import pytest

from agentpool import AgentPool, ManifestError
from agentpool.extras import install_advice
from tests.support.daemon import DEADLINE, child_env


@pytest.mark.parametrize(("name", "library"), [("assistant", "google_auth_httplib2"), ("log-monitor", "opensearchpy")])
def test_an_example_without_its_extra_says_how_to_install_it(copy_example, model_env, monkeypatch, name, library):
    monkeypatch.setitem(sys.modules, library, None)
    for variable, value in (model_env | {"ASSISTANT_TIMEZONE": "UTC", "ALERT_URL": "http://127.0.0.1:9"}).items():
        monkeypatch.setenv(variable, value)
    with pytest.raises(ManifestError) as refused:
        AgentPool(copy_example(name), db="memory")
    assert (str(refused.value).endswith(install_advice(name)), len(refused.value.problems)) == (True, 1)


@pytest.mark.parametrize(
    ("missing", "said"),
    [
        ("google_auth_oauthlib", "This example needs the 'assistant' extra; run: "),
        pytest.param("nothing", "absent.json must be the JSON of an OAuth client", marks=pytest.mark.soak),
    ],
)
def test_signing_in_says_in_one_line_what_it_lacks(copy_example, missing, said):
    code = f"import sys; sys.modules[{missing!r}] = None; import sign_in; sign_in.main('absent.json')"
    options = {"cwd": copy_example("assistant").parent, "env": child_env(), "timeout": DEADLINE}
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, **options)
    [line] = done.stderr.splitlines()
    assert (done.returncode, line.startswith(said)) == (1, True)
