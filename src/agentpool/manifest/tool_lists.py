"""An agent's `tools` and `toolsets`, as the one list that its config has."""

from __future__ import annotations

from agentpool.manifest.tree import DocumentItem

_SHELLS = ("bash", "process_management", "execution")
_FILE_TOOLS = ("read", "grep", "list_directory")
_BUNDLES = ("file_access", "code", "search", "skills", "plan", "question", "resources")


def tool_list(agent: DocumentItem) -> DocumentItem:
    entries = [entry for key in ("tools", "toolsets") for entry in agent.get(key).as_list().elements]
    tools = [tool for entry in entries for tool in _functions(entry)]
    return agent.get("tools").holding([tool for index, tool in enumerate(tools) if not _is_covered(index, tools)])


def _functions(entry: DocumentItem) -> list[DocumentItem]:
    """The functions of an `import_tools` entry, each with the options that the entry sets for all."""
    if entry.get("type").text != "import_tools":
        return [entry]
    shared = entry.without("type", "tools").entries
    tools = [tool if tool.is_map else tool.under("import_path") for tool in entry.get("tools").as_list().elements]
    return [tool.holding(shared | tool.entries) for tool in tools or [entry.holding({})]]


def _is_covered(index: int, tools: list[DocumentItem]) -> bool:
    """Whether another toolset with the same options gives all that this one does."""
    kind = tools[index].get("type").text
    if kind in _SHELLS:
        wider = [tool for tool in tools[:index] if tool.get("type").text in _SHELLS]
    elif kind in _FILE_TOOLS:
        wider = [tool for tool in tools if tool.get("type").text == "file_access"]
    elif kind in _BUNDLES:
        wider = []
    else:
        return False
    wider += [tool for tool in tools[:index] if tool.get("type").text == kind]
    return tools[index].without("type").plain() in (tool.without("type").plain() for tool in wider)
