"""Checks that span several nodes or steps: names, cycles, graph edges, prompt versions and alert metrics.

The structural checks read the document, not the models, so they still report when validation fails.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from agentpool.errors import ManifestProblem
from agentpool.manifest.document import DocumentItem, DocumentReader, Loc, SourcePosition
from agentpool.manifest.nodes import END, START
from agentpool.manifest.prompts import BASE_VERSION, NAME_ADVICE, VERSION_NAME, VERSIONS_KEY
from agentpool.manifest.responses import response_model
from agentpool.manifest.root import Manifest
from agentpool.manifest.values import suggest

_SECTIONS = {"agents": "an agent", "teams": "a team", "graphs": "a graph"}
_NODE_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,63}")
_NODE_NAME_ADVICE = "use up to 64 letters, digits, '_', '.' and '-', starting with a letter, a digit or '_'"


def node_names(document: DocumentItem) -> list[str]:
    return [name for section in _SECTIONS for name in document.get(section).entries]


def check_structure(document: DocumentItem) -> Iterator[ManifestProblem]:
    yield from _check_names(document)
    yield from _check_nesting(document)
    yield from _check_handoffs(document)
    yield from _check_prompt_versions(document)
    yield from _check_skills(document)
    for graph in document.get("graphs").children():
        yield from _check_graph(graph)


def graph_mistakes(graph: Mapping[str, Any]) -> list[str]:
    """The errors in the steps and edges of a graph that was built in Python."""
    return [problem.message for problem in _check_graph(DocumentReader([]).read_data(graph))]


def static_metric_errors(manifest: Manifest, discovered: Collection[str]) -> Iterator[tuple[Loc, str]]:
    """The alert errors that can be found without importing code. Building the nodes finds the rest."""
    for name, agent in manifest.agents.items():
        if agent.type != "native" or not agent.alerts or name in discovered:
            continue
        if (response := agent.output_type) is None:
            yield from metric_errors(manifest, name, None)
            continue
        schema = response.response_schema
        if schema.type == "inline" and not any("${" in field.type for field in schema.fields.values()):
            model = response_model(response, manifest.folder)
            yield from metric_errors(manifest, name, model.model_json_schema(mode="serialization"))


def metric_errors(manifest: Manifest, agent: str, schema: Mapping[str, Any] | None) -> Iterator[tuple[Loc, str]]:
    """The location and message for each of an agent's alerts whose metric its answers cannot contain."""
    config = manifest.agents[agent]
    if schema is None and config.type != "native":  # an external agent may answer with JSON without a schema
        return
    for index, alert in enumerate(config.alerts):
        if mistake := metric_error(alert.metric, schema):
            yield ("agents", agent, "alerts", index, "metric"), f"metric: {mistake}"


def metric_error(metric: str, schema: Mapping[str, Any] | None) -> str | None:
    """Why answers with this JSON Schema cannot contain the metric, or None. No schema means plain text."""
    if schema is None:
        return f"'{metric}' must be a field of a structured answer; give the agent an output_type"
    shapes = _schema_alternatives(schema, schema)
    for name in metric.split("."):
        if any(s.get("type", "object") == "object" and "properties" not in s for s in shapes):
            return None  # an open map: its keys are unknown until run time
        fields = {key: field for shape in shapes for key, field in shape.get("properties", {}).items()}
        if name not in fields:
            return f"the answer has no field '{name}'; {suggest(name, fields)}"
        shapes = _schema_alternatives(fields[name], schema)
    if not any(shape.get("type", "number") in ("number", "integer", "boolean") for shape in shapes):
        return f"the field '{metric}' is not a number; make it an int or a float"
    return None


def find_cycles(references: Mapping[str, Sequence[DocumentItem]]) -> Iterator[tuple[list[str], SourcePosition]]:
    """Each cycle among the names, with the position of the reference that closes it."""
    finished: set[str] = set()
    for origin in references:
        stack = {} if origin in finished else {origin: iter(references[origin])}
        while stack:
            reference = next(next(reversed(stack.values())), None)
            if reference is None:
                finished.add(stack.popitem()[0])
            elif (name := reference.text or "") in stack:
                names = list(stack)
                yield [*names[names.index(name) :], name], reference.position
            elif name in references and name not in finished:
                stack[name] = iter(references[name])


def _check_names(document: DocumentItem) -> Iterator[ManifestProblem]:
    kinds: dict[str, str] = {}
    for section, kind in _SECTIONS.items():
        for name, node in document.get(section).entries.items():
            position = node.get("name").position if section == "graphs" else node.start
            if not _NODE_NAME.fullmatch(name):
                yield position.problem(f"'{name}' cannot name {kind}; {_NODE_NAME_ADVICE}")
            if name in kinds:
                yield position.problem(f"'{name}' already names {kinds[name]}; rename one of them")
            kinds[name] = kind
    if not any(document.get(section).value for section in _SECTIONS):
        yield document.locate(("agents",)).problem("there are no agents; start with agents: {hello: {model: scripted}}")


def _check_nesting(document: DocumentItem) -> Iterator[ManifestProblem]:
    parts = {
        name: [part.get(key) for part in node.get(listing).elements]
        for section, listing, key in (("teams", "members", "name"), ("graphs", "steps", "agent"))
        for name, node in document.get(section).entries.items()
        if name not in document.get("agents").entries
    }
    for cycle, position in find_cycles(parts):
        yield position.problem(f"'{cycle[0]}' contains itself: {' -> '.join(cycle)}; break the loop")


def _check_handoffs(document: DocumentItem) -> Iterator[ManifestProblem]:
    for name, agent in document.get("agents").entries.items():
        for target in agent.get("handoffs").elements:
            if target.text == name:
                yield target.position.problem(f"'{name}' cannot hand over to itself; remove it from its own handoffs")


def _check_prompt_versions(document: DocumentItem) -> Iterator[ManifestProblem]:
    variants = document.get("model_variants").entries
    for agent in document.get("agents").children():
        config = agent.get(VERSIONS_KEY)
        versions, split = config.get("versions").entries, config.get("split")
        for name, version in versions.items():
            if name == BASE_VERSION:
                yield version.start.problem(
                    f"'{BASE_VERSION}' names the agent's own system_prompt; choose another name"
                )
            elif not VERSION_NAME.fullmatch(name):
                yield version.start.problem(f"'{name}' cannot name a version; {NAME_ADVICE}")
            if (model := version.get("model")).text is not None and model.text not in variants and not model.unexpanded:
                yield model.position.problem(
                    f"no model variant is named '{model.text}'; {suggest(model.text, variants)}"
                )
        names = [BASE_VERSION, *versions]
        chosen = {name: weight.start for name, weight in split.entries.items()}
        if (default := config.get("default")).text is not None and not default.unexpanded:
            chosen[default.text] = default.position
        for name, position in chosen.items():
            if name not in names:
                yield position.problem(f"no version is named '{name}'; {suggest(name, names)}")
        if split.entries and all(weight.value in (0, "0") for weight in split.children()):
            yield split.start.problem("every weight is 0; raise one, or remove the split")


def _check_skills(document: DocumentItem) -> Iterator[ManifestProblem]:
    paths = document.get("skills").get("paths")
    owners = [document.get("catalogue"), *document.get("agents").children()]
    if paths.elements and all(tool.get("paths") != paths for owner in owners for tool in owner.get("tools").elements):
        advice = "give an agent the toolset {type: skills}"
        yield paths.position.problem(f"no agent uses these skills; {advice}", "warning")


def _check_graph(graph: DocumentItem) -> Iterator[ManifestProblem]:
    listed = graph.get("steps")
    ids = [step.get("id") for step in listed.elements]
    if listed.reported or not ids or not all(step_id.text for step_id in ids):
        return
    steps = {step_id.text or "": step_id.position for step_id in ids}
    for step in listed.elements:
        if (step.get("agent").value is None) == (step.get("function").value is None):
            yield step.position.problem("a step needs either 'agent' or 'function'; give it exactly one")
    if (output := graph.get("output")).text is not None and output.text not in steps and not output.unexpanded:
        yield output.position.problem(f"no step is named '{output.text}'; {suggest(output.text, steps)}")
    edges = graph.get("edges")
    problems = list(_check_ids(ids)) or list(_check_endpoints(edges, list(steps)))
    yield from problems
    ends = [edge.get(side) for edge in edges.elements for side in ("from", "to")]
    if not problems and ends and all(end.elements and all(map(_is_known, end.elements)) for end in ends):
        yield from _check_paths(edges, steps)


def _is_known(name: DocumentItem) -> bool:
    return name.text is not None and not (name.reported or name.unexpanded)


def _check_ids(ids: list[DocumentItem]) -> Iterator[ManifestProblem]:
    seen: set[str | None] = set()
    for step_id in ids:
        if step_id.text in (START, END):
            yield step_id.position.problem(f"'{step_id.text}' is reserved for edges; give the step another id")
        elif step_id.text in seen:
            yield step_id.position.problem(f"'{step_id.text}' already names a step; rename one of them")
        seen.add(step_id.text)


def _check_endpoints(edges: DocumentItem, steps: list[str]) -> Iterator[ManifestProblem]:
    for edge in edges.elements:
        for side, terminal in (("from", START), ("to", END)):
            for name in filter(_is_known, edge.get(side).elements):
                if name.value in (START, END) and name.value != terminal:
                    yield name.position.problem(f"no edge can lead {side} '{name.value}'; turn it around")
                elif name.value != terminal and name.value not in steps:
                    advice = suggest(name.value, [*steps, terminal])
                    yield name.position.problem(f"no step is named '{name.value}'; {advice}")
        if edge.get("map").value is True and any(name.value == END for name in edge.get("to").elements):
            yield edge.get("map").position.problem("'map' runs a step for each item, and 'end' is no step; remove it")


def _check_paths(edges: DocumentItem, steps: Mapping[str, SourcePosition]) -> Iterator[ManifestProblem]:
    links: list[tuple[set[str], set[str]]] = [
        (set(edge.get("from").to_python()), set(edge.get("to").to_python())) for edge in edges.elements
    ]
    reached = _reachable_from(START, links)
    reaches_end = _reachable_from(
        END, [({target}, sources) for sources, targets in reversed(links) for target in targets]
    )
    for name, position in steps.items():
        if name not in reached:
            yield position.problem(f"the step '{name}' cannot be reached from start; add an edge to it")
        elif name not in reaches_end:
            yield position.problem(f"the step '{name}' cannot reach end; add an edge from it")


def _reachable_from(origin: str, links: list[tuple[set[str], set[str]]]) -> set[str]:
    """The steps reachable from `origin`. Like a join, a link is followed once all of its sources are reached."""
    reached, before = {origin}, 0
    while len(reached) > before:
        before = len(reached)
        for sources, targets in links:
            if sources <= reached:
                reached |= targets
    return reached


def _schema_alternatives(shape: Mapping[str, Any], root: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """The alternatives of a JSON Schema, with references and unions resolved."""
    if "$ref" in shape:
        shape = root.get("$defs", {}).get(shape["$ref"].rpartition("/")[2], {})
    choices: Sequence[Mapping[str, Any]] = shape.get("anyOf") or shape.get("oneOf") or ()
    return [found for choice in choices for found in _schema_alternatives(choice, root)] or [shape]
