import anthropic
import pytest

from tests.support.daemon import DEADLINE, QUICK_RESILIENCE, Daemon, write_manifest

KEY = "the-key-of-ann-which-is-long-enough"
MANIFEST = """
_model: &model {base_url: "${UPSTREAM_URL}", api_key: key}
server: {auth: {api_keys: [{key: "${ANN_KEY}", user: ann}]}}
agents:
  desk:
    model: {<<: *model, identifier: "openai:desk"}
    system_prompt: You run the desk.
    tools: [{import_path: shop.refund, requires_confirmation: true}, shop.find_order]
  clerk: {model: {<<: *model, identifier: "openai:clerk"}}
"""


@pytest.fixture(scope="package")
def daemon(upstream, tmp_path_factory):
    config = write_manifest(tmp_path_factory.mktemp("anthropic"), MANIFEST + QUICK_RESILIENCE)
    with Daemon(config, "--protocol", "anthropic", "--protocol", "rest", env={"ANN_KEY": KEY}) as daemon:
        yield daemon


@pytest.fixture(scope="package")
async def client(daemon):
    options = {"api_key": KEY, "timeout": DEADLINE, "_strict_response_validation": True}
    async with anthropic.AsyncAnthropic(base_url=daemon.url, **options) as client:
        yield client
