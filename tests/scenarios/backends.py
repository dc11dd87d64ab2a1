"""What stands behind the protocols. Every scenario runs once for each entry of `BACKENDS`, on a daemon of its own."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Backend:
    """A manifest, and the names of the nodes in it that the scenarios call."""

    manifest: str
    files: dict = field(default_factory=dict)
    agent: str = "desk"
    """The node under test. It asks the upstream's model `desk`, and has `find_order` and a gated `refund`."""
    sequence: str = "relay"
    """The agent, and then a member on the model `clerk`."""
    parallel: str = "panel"
    """The same two members, side by side."""


NATIVE = """
model_variants:
  house: {identifier: "openai:desk", base_url: "${UPSTREAM_URL}", api_key: unused}
  aide: {identifier: "openai:clerk", base_url: "${UPSTREAM_URL}", api_key: unused}
server: {drain_timeout: 0}
agents:
  desk:
    model: house
    tools: [shop.find_order, {import_path: shop.refund, requires_confirmation: true}]
  clerk: {model: aide}
teams:
  relay: {mode: sequential, members: [desk, clerk]}
  panel: {mode: parallel, members: [desk, clerk]}
"""

BACKENDS = {"native": Backend(NATIVE)}
