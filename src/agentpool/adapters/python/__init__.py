"""Nodes for the user's own Python objects. LangChain and LangGraph are imported only to wrap one of their objects."""

from __future__ import annotations

import copy
import inspect
import sys
from typing import Any, cast

from pydantic_ai.agent import AbstractAgent

from agentpool.adapters.python.function import FunctionAgent
from agentpool.adapters.python.pydantic_agent import PydanticAgent
from agentpool.errors import InvalidRequest, ManifestError
from agentpool.graphs.class_graph import ClassGraph, prepare_class_agent
from agentpool.manifest import Manifest, PythonAgentConfig
from agentpool.nodes.agent_folders import AgentFolder, import_agent_code, load_agent_folder
from agentpool.nodes.node import AnyNode, MessageNode


def import_agent(name: str, config: PythonAgentConfig, manifest: Manifest) -> AnyNode:
    """Import the object that a manifest entry names, as a node. Raises `ManifestError`."""
    agent_folder = load_agent_folder(manifest, name)
    source = _sole_agent_class(manifest, name, config.import_path) or import_agent_code(
        manifest, name, config.import_path
    )
    if isinstance(source, MessageNode):
        source = copy.copy(cast(AnyNode, source))  # its module outlives the pool, and several entries may name it
    try:
        node = as_node(source, name, agent_folder)
    except InvalidRequest as error:
        raise ManifestError([manifest.problem(("agents", name, "import_path"), str(error))]) from error
    node.display_name = config.display_name or (name if node.display_name == node.name else node.display_name)
    node.description = config.description or node.description
    node.name = name
    return node


def as_node(source: Any, name: str | None = None, agent_folder: AgentFolder | None = None) -> AnyNode:
    """Wrap an object in the node for its type. A node is returned as it is.

    Raises:
        InvalidRequest: The object cannot be an agent, or has no name.
    """
    if isinstance(source, ClassGraph) or _is_agent_class(source):
        return prepare_class_agent(cast("ClassGraph[Any]", source), agent_folder)
    if isinstance(source, MessageNode):
        return cast(AnyNode, source)
    agent_folder = agent_folder or AgentFolder()
    name = name or getattr(source, "name", None) or getattr(source, "__name__", None)
    if not isinstance(name, str):
        raise InvalidRequest(f"This {type(source).__name__} has no name of its own. Give it one with `name=`.")
    if isinstance(source, AbstractAgent):
        return PydanticAgent(name, cast("AbstractAgent[Any, Any]", source), agent_folder)
    if _is_instance(source, "langgraph.pregel", "Pregel"):
        from agentpool.adapters.python.langgraph import LangGraphAgent

        return LangGraphAgent(name, source, agent_folder)
    if _is_instance(source, "langchain_core.runnables.base", "Runnable"):
        from agentpool.adapters.python.langchain import LangChainAgent

        return LangChainAgent(name, source, agent_folder)
    if _is_instance(source, "langgraph.graph.state", "StateGraph"):
        raise InvalidRequest("This graph is not compiled. Name the result of its `compile()`.")
    if inspect.isclass(source) or not callable(source):
        what = f"The class {source.__name__}" if inspect.isclass(source) else f"A {type(source).__name__}"
        raise InvalidRequest(
            f"{what} cannot be an agent. Use a function, a generator function, a node, a pydantic-ai agent, "
            "a LangChain runnable or a compiled LangGraph graph."
        )
    return FunctionAgent(name, source, agent_folder)


def _sole_agent_class(manifest: Manifest, name: str, import_path: str) -> Any:
    """The only agent class in an agent folder's module, if that module does not define `agent`. Otherwise None."""
    module_name, _, attribute = import_path.partition(":")
    if attribute != "agent" or name not in manifest.discovered_agents:
        return None
    module = import_agent_code(manifest, name, module_name)
    values: list[Any] = list(module.__dict__.values())
    classes = {value for value in values if _is_agent_class(value) and value.__module__ == module.__name__}
    leaves = [cls for cls in classes if not any(other is not cls and issubclass(other, cls) for other in classes)]
    return leaves[0] if len(leaves) == 1 and not hasattr(module, "agent") else None


def _is_agent_class(source: object) -> bool:
    return inspect.isclass(source) and issubclass(source, ClassGraph)


def _is_instance(source: object, module: str, class_name: str) -> bool:
    """`isinstance` without importing the class: if its module is not loaded, it has no instances."""
    return module in sys.modules and isinstance(source, getattr(sys.modules[module], class_name))
