import pytest

from agentpool import AgentPool, NotFound
from agentpool.build.registry import draw_diagram
from agentpool.manifest import load_manifest

GRAPH = """
graph:
  name: g
  steps: [{id: a, agent: alpha, label: 'say "hi" <b>'}, {id: b, function: own.step}]
  edges: [{from: start, to: [a, b]}, {from: [a, b], to: end, condition: "output.a || true"}]
"""


def test_a_graph_is_drawn_without_importing_code_and_its_labels_stay_text(write):
    assert draw_diagram(load_manifest(write(GRAPH, "raise SystemExit")), "g").splitlines() == [
        "flowchart TD",
        '  n0(["start"])',
        '  n1["say #34;hi#34; #60;b#62;"]',
        '  n2["b (own.step)"]',
        '  n3(["end"])',
        "  n0 --> n1",
        "  n0 --> n2",
        '  nj1(("join"))',
        "  n1 --> nj1",
        "  n2 --> nj1",
        '  nj1 -.->|"output.a #124;#124; true"| n3',
    ]


def test_a_lone_agent_is_one_step(write):
    manifest = load_manifest(write())
    assert 'n1["alpha"]\n  n2(["end"])\n  n0 --> n1\n  n1 --> n2' in draw_diagram(manifest, "alpha")
    with pytest.raises(NotFound, match="Choose from alpha"):
        draw_diagram(manifest, "nobody")


def test_a_built_node_is_drawn_as_its_manifest_is(write):
    team = "teams: {t: {mode: sequential, members: [alpha], connections: [{name: beta, connection_type: context}]}}"
    pool = AgentPool(write(GRAPH + team, "step = str"))
    assert all(pool.service.diagram(pool[name]) == draw_diagram(pool.manifest, name) for name in pool)
    assert all(
        part in pool.service.diagram(pool["t"]) for part in ('subgraph n1["t"]', 'm1["alpha"]', 'n1 -->|"context"| n2')
    )
