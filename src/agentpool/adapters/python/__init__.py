"""The user's own Python objects as nodes. LangChain and LangGraph are imported only for an object of theirs."""

from __future__ import annotations

import copy
import inspect
import sys
from typing import Any, cast

from pydantic_ai.agent import AbstractAgent

from agentpool.adapters.python.function import FunctionAgent
from agentpool.adapters.python.pydantic_agent import PydanticAgent
from agentpool.errors import InvalidRequest, ManifestError
from agentpool.graphs.class_graph import ClassGraph, adopt
from agentpool.manifest import Manifest, PythonAgentConfig
from agentpool.nodes.agent_folders import AgentFolder, import_for, load_agent_folder
from agentpool.nodes.node import AnyNode, MessageNode
from agentpool.tools.mcp import McpServers


def build(manifest: Manifest, name: str, mcp_servers: McpServers) -> AnyNode:
    return import_agent(name, manifest.agent(name, PythonAgentConfig), manifest)


def import_agent(name: str, config: PythonAgentConfig, manifest: Manifest) -> AnyNode:
    agent_folder = load_agent_folder(manifest, name)
    source = _class_in(manifest, name, config.import_path) or import_for(manifest, name, config.import_path)
    if isinstance(source, MessageNode):
        source = copy.copy(cast(AnyNode, source))  # its module outlives the pool, and several entries may name it
    try:
        node = node_of(source, name, agent_folder)
    except InvalidRequest as error:
        raise ManifestError([manifest.problem(("agents", name, "import_path"), str(error))]) from error
    node.display_name = config.display_name or (name if node.display_name == node.name else node.display_name)
    node.description = config.description or node.description
    node.name = name
    return node


def node_of(source: Any, name: str | None = None, agent_folder: AgentFolder | None = None) -> AnyNode:
    """A node as it is, and anything else that can be an agent wrapped in one.

    Raises:
        InvalidRequest: The object cannot be an agent, or has no name.
    """
    if isinstance(source, ClassGraph) or _is_agent_class(source):
        return adopt(cast("ClassGraph[Any]", source), agent_folder)
    if isinstance(source, MessageNode):
        return cast(AnyNode, source)
    agent_folder = agent_folder or AgentFolder()
    name = name or getattr(source, "name", None) or getattr(source, "__name__", None)
    if not isinstance(name, str):
        raise InvalidRequest(f"This {type(source).__name__} has no name of its own. Give it one with `name=`.")
    if isinstance(source, AbstractAgent):
        return PydanticAgent(name, cast("AbstractAgent[Any, Any]", source), agent_folder)
    if _is_a(source, "langgraph.pregel", "Pregel"):
        from agentpool.adapters.python.langgraph import LangGraphAgent

        return LangGraphAgent(name, source, agent_folder)
    if _is_a(source, "langchain_core.runnables.base", "Runnable"):
        from agentpool.adapters.python.langchain import ChainAgent

        return ChainAgent(name, source, agent_folder)
    if _is_a(source, "langgraph.graph.state", "StateGraph"):
        raise InvalidRequest("This graph is not compiled. Name the result of its `compile()`.")
    if inspect.isclass(source) or not callable(source):
        what = f"The class {source.__name__}" if inspect.isclass(source) else f"A {type(source).__name__}"
        raise InvalidRequest(
            f"{what} cannot be an agent. Use a function, a generator function, a node, a pydantic-ai agent, "
            "a LangChain runnable or a compiled LangGraph graph."
        )
    return FunctionAgent(name, source, agent_folder)


def _class_in(manifest: Manifest, name: str, import_path: str) -> Any:
    """The one class agent in a module that was expected to have an `agent`, if it has none."""
    module_name, _, attribute = import_path.partition(":")
    if attribute != "agent" or name not in manifest.homes:
        return None
    module = import_for(manifest, name, module_name)
    found: list[Any] = list(module.__dict__.values())
    own = {kind for kind in found if _is_agent_class(kind) and kind.__module__ == module.__name__}
    leaves = [kind for kind in own if not any(other is not kind and issubclass(other, kind) for other in own)]
    return leaves[0] if len(leaves) == 1 and not hasattr(module, "agent") else None


def _is_agent_class(source: object) -> bool:
    return inspect.isclass(source) and issubclass(source, ClassGraph)


def _is_a(source: object, module: str, kind: str) -> bool:
    return module in sys.modules and isinstance(source, getattr(sys.modules[module], kind))
