"""Imports the middleware, listeners and capabilities that a manifest names."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Generator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, cast, get_args

from pydantic_ai.capabilities import CAPABILITY_TYPES, AbstractCapability

from agentpool.errors import AgentPoolError, InvalidRequest, ManifestProblem
from agentpool.manifest import Manifest, import_object
from agentpool.manifest.middleware import CapabilityConfig, MiddlewareConfig
from agentpool.manifest.values import suggest
from agentpool.nodes.builtins.event_handlers import work_logger
from agentpool.nodes.graphs.functions import UserFunction
from agentpool.nodes.listeners import Listeners, Topic
from agentpool.nodes.middleware import HOOKS, Middleware

# A second layer of attempts would multiply those of the policy.
_RIVALS = {"RetryOnModelErrors": "`resilience`", "ModelFallback": "a model of the type fallback"}


class ExtensionLoader:
    """Notes each mistake in `problems`, and goes on."""

    def __init__(self, manifest: Manifest) -> None:
        self.problems: list[ManifestProblem] = []
        self._manifest = manifest

    def pool_middleware(self) -> tuple[Middleware, ...]:
        return self._layers(self._manifest.middleware, self._manifest.folder)

    def middleware_of(self, name: str) -> tuple[Middleware, ...]:
        section = next(key for key in ("agents", "teams", "graphs") if name in getattr(self._manifest, key))
        configs = getattr(self._manifest, section)[name].middleware
        return self._layers(configs, self._manifest.folder_of(name), section, name)

    def listeners(self) -> Listeners:
        listeners = Listeners()
        for topic in get_args(Topic):
            for index, path in enumerate(getattr(self._manifest.listeners, topic)):
                with self._blaming("listeners", topic, index):
                    listeners.add(topic, UserFunction.of(import_object(path, self._manifest.folder)))
        for name, config in {**self._manifest.agents, **self._manifest.teams, **self._manifest.graphs}.items():
            if config.event_handlers:
                log = work_logger(name, self._manifest.secrets, detailed="detailed" in config.event_handlers)
                listeners.add("tool_executed", log)
                listeners.add("run_completed", log)
        return listeners

    def _layers(self, configs: Sequence[MiddlewareConfig], folder: Path, *loc: str) -> tuple[Middleware, ...]:
        layers: list[Middleware] = []
        for index, config in enumerate(configs):
            with self._blaming(*loc, "middleware", index):
                layers.append(_middleware(config, folder))
        return tuple(layers)

    @contextmanager
    def _blaming(self, *loc: str | int) -> Generator[None]:
        try:
            yield
        except AgentPoolError as error:
            self.problems.append(self._manifest.problem(loc, str(error).splitlines()[0]))


def capability(config: CapabilityConfig, folder: Path) -> AbstractCapability[Any]:
    """Raises `ImportFailed` or `InvalidRequest`."""
    name = config.type
    if name in _RIVALS:
        raise InvalidRequest(f"'{name}' would repeat requests behind the retry policy's back; use {_RIVALS[name]}")
    if name in CAPABILITY_TYPES:
        return _make(name, CAPABILITY_TYPES[name].from_spec, config.args)
    if "." not in name and ":" not in name:
        raise InvalidRequest(f"pydantic-ai has no capability '{name}'; {suggest(name, CAPABILITY_TYPES)}")
    found: object = _instance(name, config.args, folder)
    if not isinstance(found, AbstractCapability):
        raise InvalidRequest(f"'{name}' is no capability; subclass pydantic_ai.capabilities.AbstractCapability")
    return cast("AbstractCapability[Any]", found)


def _middleware(config: MiddlewareConfig, folder: Path) -> Middleware:
    if config.import_path:
        found = import_object(path := config.import_path, folder)
        if inspect.isfunction(found) and not config.args and len(inspect.signature(found).parameters) == 2:
            with suppress(InvalidRequest):  # it may be a factory whose parameters have defaults
                return Middleware.of(_make(path, found, {}))
            raise InvalidRequest(f"'{path}' is one hook, so say which: write {{before: {path}}}, or after, or on_error")
        return Middleware.of(_instance(path, config.args, folder))
    return Middleware(**{hook: import_object(path, folder) for hook in HOOKS if (path := getattr(config, hook))})


def _instance(path: str, args: dict[str, Any], folder: Path) -> Any:
    """The object at a path, or what the class or function there makes."""
    found = import_object(path, folder)
    if inspect.isclass(found) or inspect.isroutine(found):
        return _make(path, found, args)
    if args:
        raise InvalidRequest(f"'{path}' is neither a class nor a function, so it takes no 'args'; remove them")
    return found


def _make(name: str, factory: Callable[..., Any], args: dict[str, Any]) -> Any:
    try:
        return factory(**args)
    except Exception as error:
        raise InvalidRequest(f"calling '{name}' with its 'args' raised {type(error).__name__}: {error}") from error
