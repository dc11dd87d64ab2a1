"""Checks that span several nodes or steps.

They read the document and not the models, so that they can report along with every other mistake.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from agentpool.errors import ManifestProblem
from agentpool.manifest.document import DocumentItem, DocumentReader, SourcePosition
from agentpool.manifest.nodes import END, START
from agentpool.manifest.prompts import check_versions
from agentpool.manifest.values import suggest

_SECTIONS = {"agents": "an agent", "teams": "a team", "graphs": "a graph"}
_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,63}")
_NAME_ADVICE = "use up to 64 letters, digits, '_', '.' and '-', starting with a letter, a digit or '_'"


def node_names(document: DocumentItem) -> list[str]:
    return [name for section in _SECTIONS for name in document.get(section).entries]


def check_structure(document: DocumentItem) -> Iterator[ManifestProblem]:
    yield from _check_names(document)
    yield from _check_nesting(document)
    yield from check_versions(document)
    yield from _check_skills(document)
    for graph in document.get("graphs").children():
        yield from _check_graph(graph)


def graph_mistakes(graph: Mapping[str, Any]) -> list[str]:
    """What is wrong with the steps and edges of a graph that comes from no file."""
    return [problem.message for problem in _check_graph(DocumentReader([]).read_data(graph))]


def find_cycles(references: Mapping[str, Sequence[DocumentItem]]) -> Iterator[tuple[list[str], SourcePosition]]:
    """Each loop among names, with the place of the reference that closes it."""
    finished: set[str] = set()
    for origin in references:
        trail = {} if origin in finished else {origin: iter(references[origin])}
        while trail:
            reference = next(next(reversed(trail.values())), None)
            if reference is None:
                finished.add(trail.popitem()[0])
            elif (name := reference.text or "") in trail:
                names = list(trail)
                yield [*names[names.index(name) :], name], reference.place
            elif name in references and name not in finished:
                trail[name] = iter(references[name])


def _check_names(document: DocumentItem) -> Iterator[ManifestProblem]:
    kinds: dict[str, str] = {}
    for section, kind in _SECTIONS.items():
        for name, node in document.get(section).entries.items():
            place = node.get("name").place if section == "graphs" else node.start
            if not _NAME.fullmatch(name):
                yield place.problem(f"'{name}' cannot name {kind}; {_NAME_ADVICE}")
            if name in kinds:
                yield place.problem(f"'{name}' already names {kinds[name]}; rename one of them")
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
    for cycle, place in find_cycles(parts):
        yield place.problem(f"'{cycle[0]}' contains itself: {' -> '.join(cycle)}; break the loop")


def _check_skills(document: DocumentItem) -> Iterator[ManifestProblem]:
    paths = document.get("skills").get("paths")
    owners = [document.get("catalogue"), *document.get("agents").children()]
    if paths.elements and all(tool.get("paths") != paths for owner in owners for tool in owner.get("tools").elements):
        advice = "give an agent the toolset {type: skills}"
        yield paths.place.problem(f"no agent uses these skills; {advice}", "warning")


def _check_graph(graph: DocumentItem) -> Iterator[ManifestProblem]:
    listed = graph.get("steps")
    ids = [step.get("id") for step in listed.elements]
    if listed.reported or not ids or not all(step_id.text for step_id in ids):
        return
    steps = {step_id.text or "": step_id.place for step_id in ids}
    for step in listed.elements:
        if (step.get("agent").value is None) == (step.get("function").value is None):
            yield step.place.problem("a step needs either 'agent' or 'function'; give it exactly one")
    if (output := graph.get("output")).text is not None and output.text not in steps and not output.unexpanded:
        yield output.place.problem(f"no step is named '{output.text}'; {suggest(output.text, steps)}")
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
            yield step_id.place.problem(f"'{step_id.text}' is reserved for edges; give the step another id")
        elif step_id.text in seen:
            yield step_id.place.problem(f"'{step_id.text}' already names a step; rename one of them")
        seen.add(step_id.text)


def _check_endpoints(edges: DocumentItem, steps: list[str]) -> Iterator[ManifestProblem]:
    for edge in edges.elements:
        for side, terminal in (("from", START), ("to", END)):
            for name in filter(_is_known, edge.get(side).elements):
                if name.value in (START, END) and name.value != terminal:
                    yield name.place.problem(f"no edge can lead {side} '{name.value}'; turn it around")
                elif name.value != terminal and name.value not in steps:
                    advice = suggest(name.value, [*steps, terminal])
                    yield name.place.problem(f"no step is named '{name.value}'; {advice}")
        if edge.get("map").value is True and any(name.value == END for name in edge.get("to").elements):
            yield edge.get("map").place.problem("'map' runs a step for each item, and 'end' is no step; remove it")


def _check_paths(edges: DocumentItem, steps: Mapping[str, SourcePosition]) -> Iterator[ManifestProblem]:
    links: list[tuple[set[str], set[str]]] = [
        (set(edge.get("from").plain()), set(edge.get("to").plain())) for edge in edges.elements
    ]
    reached = _spread(START, links)
    ending = _spread(END, [({target}, sources) for sources, targets in reversed(links) for target in targets])
    for name, place in steps.items():
        if name not in reached:
            yield place.problem(f"the step '{name}' cannot be reached from start; add an edge to it")
        elif name not in ending:
            yield place.problem(f"the step '{name}' cannot reach end; add an edge from it")


def _spread(origin: str, links: list[tuple[set[str], set[str]]]) -> set[str]:
    """Everything that `origin` leads to. A link is crossed once all of its sources are reached, as a join is."""
    reached, before = {origin}, 0
    while len(reached) > before:
        before = len(reached)
        for sources, targets in links:
            if sources <= reached:
                reached |= targets
    return reached
