"""Builds a native `Agent` from its entry in the manifest. This imports the user's code and looks for API keys."""

from __future__ import annotations

import inspect
from functools import cache, partial
from typing import Any

from pydantic_ai import Tool, ToolOutput
from pydantic_ai.agent import AgentRetries
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.usage import UsageLimits

from agentpool.agents.agent import Agent
from agentpool.agents.builtins.toolsets import builtin_tools, skill_source
from agentpool.agents.delegation import delegate_tool, handoff_tool, list_agents_tool, worker_tool
from agentpool.agents.prompts import CallerPrompts
from agentpool.build.extensions import ProblemCollector, build_capability
from agentpool.errors import InvalidRequest, ManifestError
from agentpool.manifest import (
    AgentConfig,
    FilePromptConfig,
    FunctionPromptConfig,
    FunctionToolConfig,
    LibraryPromptConfig,
    Manifest,
    PromptConfig,
    StaticPromptConfig,
    SubagentToolConfig,
    import_object,
    response_model,
)
from agentpool.manifest.approvals import ApprovalRules, unknown_arguments
from agentpool.manifest.prompts import BASE_VERSION
from agentpool.manifest.tools import GatedConfig, SkillsConfig
from agentpool.models.variants import ModelVariants
from agentpool.nodes.contexts import ALL_NODES
from agentpool.nodes.settings import NodeContract, PromptVersion, PromptVersions
from agentpool.tools.functions import function_tool
from agentpool.tools.mcp import McpServers
from agentpool.tools.policy import ToolRule, label
from agentpool.tools.resources import ResourceSource


class AgentBuilder:
    """Builds one agent. It continues after a mistake, so that all mistakes are reported at once."""

    def __init__(
        self,
        manifest: Manifest,
        name: str,
        mcp_servers: McpServers,
        models: ModelVariants,
        contract: NodeContract,
        loc: tuple[str, ...] = (),
    ) -> None:
        """`loc` is the entry's location in the manifest, if that is not under `agents`."""
        self._manifest = manifest
        self._name = name
        self._config = manifest.agent(name, AgentConfig)
        self._folder = manifest.folder_of(name)
        self._mcp_servers = mcp_servers
        self._models = models
        self._contract = contract
        self._caller_prompts = CallerPrompts()
        self._problems = ProblemCollector(manifest, loc or ("agents", name))

    def build(self) -> Agent[Any]:
        """Raises `ManifestError`, with every mistake in the agent's entry."""
        config = self._config
        parts: dict[str, Any] = {
            "system_prompt": self._system_prompt(config.system_prompt),
            "prompt_versions": self._prompt_versions(),
            "caller_prompts": self._caller_prompts,
            "tools": self._tools(),
        }
        with self._problems.at("model"):
            parts["model"] = self._models.build(config.model)
        capabilities: list[AbstractCapability[Any]] = []
        for index, entry in enumerate(config.capabilities):
            with self._problems.at("capabilities", index):
                capabilities.append(build_capability(entry, self._folder))
        if self._contract.response:
            parts["output_type"] = self._contract.response
        if response := config.output_type:
            with self._problems.at("output_type"):
                output_type = parts["output_type"] = response_model(response, self._folder)
                if response.result_tool_name or response.description:
                    tool_name = response.result_tool_name
                    parts["output_tool"] = ToolOutput(output_type, name=tool_name, description=response.description)
        if servers := list(self._manifest.mcp_servers_of(self._name).values()):
            taken, confirm = [tool.name for tool in parts["tools"]], config.requires_tool_confirmation
            parts["toolsets"] = [self._mcp_servers.toolset(servers, confirm=confirm, taken=taken)]
        if not self._problems.found:
            with self._problems.at():
                return Agent(
                    self._name,
                    capabilities=capabilities,
                    resources=self._resources(),
                    delegates=self._delegates(),
                    search_above=self._manifest.catalogue.search_above,
                    memory=config.memory,
                    usage_limits=UsageLimits(**config.usage_limits.model_dump()),
                    retries=self._retries(),
                    end_strategy=config.end_strategy,
                    confirm_extra_tools=config.requires_tool_confirmation == "always",
                    approval=ToolRule.configured(config.approval).approval,
                    description=config.description,
                    display_name=config.display_name,
                    **parts,
                )
        raise ManifestError(self._problems.found)

    def _prompt_versions(self) -> PromptVersions | None:
        if (config := self._config.prompt_versions) is None:
            return None
        versions = {BASE_VERSION: PromptVersion()}
        for name, version in config.versions.items():
            prompt = self._system_prompt(version.system_prompt, "prompt_versions", "versions", name)
            settings = version.settings.model_dump(exclude_none=True)
            versions[name] = PromptVersion(prompt or None, version.model, settings, version.description)
        return PromptVersions(versions, config.default, config.split)

    def _system_prompt(self, prompts: tuple[PromptConfig, ...], *loc: str) -> str:
        texts: list[str] = []
        for index, prompt in enumerate(prompts):
            with self._problems.at(*loc, "system_prompt", index):
                texts.append(self._prompt_text(prompt).strip())
        return "\n\n".join(filter(None, texts))

    def _prompt_text(self, prompt: PromptConfig) -> str:
        match prompt:
            case StaticPromptConfig():
                return prompt.content
            case LibraryPromptConfig():
                return self._manifest.prompts.system_prompts[prompt.reference].content
            case FilePromptConfig():
                text = prompt.read()
                return _render(text, prompt.variables) if prompt.variables else text
            case FunctionPromptConfig():
                function = import_object(prompt.function, self._folder)
                if _takes_caller(function, prompt):
                    with_arguments = partial(function, **prompt.arguments)
                    return self._caller_prompts.add(prompt.function, lambda caller: with_arguments(caller=caller))
                try:
                    text = function(**prompt.arguments)
                except Exception as error:
                    raise InvalidRequest(f"{prompt.function} raised {type(error).__name__}: {error}") from error
                if not isinstance(text, str):
                    raise InvalidRequest(f"{prompt.function} must be a plain function that returns text")
                return text

    def _tools(self) -> list[Tool[Any]]:
        confirm = self._config.requires_tool_confirmation
        tools: dict[str, Tool[Any]] = {}
        delegation_rule = ToolRule().under(confirm)
        # Several entries may give these two, and then they share the tool.
        delegate = cache(lambda: label(delegate_tool(), delegation_rule))
        list_agents = cache(lambda: label(list_agents_tool(), delegation_rule))

        def add(tool: Tool[Any]) -> None:
            if tools.setdefault(tool.name, tool) is not tool:
                raise InvalidRequest(
                    f"the agent already has a tool named '{tool.name}'; drop one, or give a function another `name`"
                )

        for index, config in enumerate(self._config.tools):
            with self._problems.at("tools", index):
                if not config.enabled:
                    continue
                if isinstance(config, SubagentToolConfig):
                    add(delegate())
                    if config.type != "subagent":
                        add(list_agents())
                    continue
                if isinstance(config, FunctionToolConfig):
                    built = [function_tool(config, self._folder, confirm=confirm)]
                else:
                    built = builtin_tools(config, self._folder, self._manifest.knowledge, confirm=confirm)
                for tool in built:
                    add(tool)
                if isinstance(config, GatedConfig) and config.approval:
                    self._check_rule_arguments(config.approval, built, "tools", index)
        for index, worker in enumerate(self._config.workers):
            with self._problems.at("workers", index):
                add(label(worker_tool(worker.name, with_history=worker.pass_message_history), delegation_rule))
        if self._config.handoffs:
            with self._problems.at("handoffs"):
                add(label(handoff_tool(self._config.handoffs), delegation_rule))
        return list(tools.values())

    def _check_rule_arguments(self, rules: ApprovalRules, tools: list[Tool[Any]], *loc: str | int) -> None:
        """Report each rule that reads an argument which none of the tools has."""
        schemas = [tool.function_schema.json_schema for tool in tools]
        if any(schema.get("additionalProperties") or "$ref" in schema for schema in schemas):
            return
        for index, message in unknown_arguments(rules, [name for s in schemas for name in s.get("properties", ())]):
            with self._problems.at(*loc, "approval", index, "when"):
                raise InvalidRequest(message)

    def _resources(self) -> list[ResourceSource]:
        configs = [tool for tool in self._config.tools if isinstance(tool, SkillsConfig) and tool.enabled]
        servers = self._mcp_servers.resources(self._manifest.mcp_servers_of(self._name).values())
        return [*(skill_source(config, self._folder) for config in configs), *servers]

    def _delegates(self) -> list[str]:
        names = [worker.name for worker in self._config.workers]
        for tool in self._config.tools:
            if isinstance(tool, SubagentToolConfig) and tool.enabled:
                names += [ALL_NODES] if tool.agents is None else tool.agents
        return names

    def _retries(self) -> AgentRetries:
        config = self._config
        choices = (config.output_retries, config.output_type and config.output_type.output_retries, config.retries)
        return {"tools": config.retries, "output": next(count for count in choices if count is not None)}


def _takes_caller(function: Any, prompt: FunctionPromptConfig) -> bool:
    """Raises `InvalidRequest` if it does, and could not be called with the prompt's arguments."""
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):
        return False
    if "caller" not in signature.parameters or "caller" in prompt.arguments:
        return False
    try:
        signature.bind(caller=None, **prompt.arguments)
    except TypeError as error:
        raise InvalidRequest(f"{prompt.function} cannot be called: {error}; check `arguments`") from None
    return True


def _render(template: str, variables: dict[str, Any]) -> str:
    from jinja2 import StrictUndefined, TemplateError  # slow to import
    from jinja2.sandbox import SandboxedEnvironment

    try:
        return SandboxedEnvironment(undefined=StrictUndefined).from_string(template).render(variables)
    except TemplateError as error:
        raise InvalidRequest(f"the file's template failed: {error}; check `variables`") from error
