"""Imports the middleware, listeners and capabilities that a manifest names.

The listener behind a node's `event_handlers`, which logs its work.

The user's own function from a credential to a caller.
"""

from __future__ import annotations

import inspect
import json
import logging
from collections.abc import Callable, Collection, Generator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, cast, get_args

from pydantic_ai.capabilities import CAPABILITY_TYPES, AbstractCapability

from agentpool.errors import AgentPoolError, InvalidRequest, ManifestError, ManifestProblem
from agentpool.manifest import ImportFailed, Manifest, import_object, redact
from agentpool.manifest.nodes import CapabilityConfig, MiddlewareConfig
from agentpool.manifest.values import suggest
from agentpool.messages import as_text
from agentpool.nodes.hooks import HOOKS, Listener, Listeners, Middleware, RunCompletedNotice, ToolExecutedNotice, Topic
from agentpool.nodes.plan import UserFunction

logger = logging.getLogger(__name__)

_SHOWN = 500


def work_logger(node: str, secrets: Collection[str], *, detailed: bool) -> Listener:
    secrets = {*secrets, *(json.dumps(secret, ensure_ascii=False)[1:-1] for secret in secrets)}  # as in arguments

    def quoted(value: object) -> str:
        """Cut and escaped only once it is redacted, or a secret could remain in part or in another form."""
        return repr(redact(as_text(value), secrets)[:_SHOWN])

    async def log(notice: ToolExecutedNotice | RunCompletedNotice) -> None:
        if notice.node != node:
            return
        if isinstance(notice, ToolExecutedNotice):
            line = f"called {quoted(notice.tool)[1:-1]} ({notice.result.outcome})"  # the model wrote the name
            details = [notice.arguments, notice.result.content]
        else:
            line, details = "answered", [notice.reply.text]
        shown = " -> ".join(quoted(detail) for detail in details if detailed)
        logger.info("%s %s in %s%s", node, line, notice.run_id, shown and f": {shown}")

    return log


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


SignIn = Callable[[str, Any], object]


def sign_in_of(manifest: Manifest) -> SignIn | None:
    """What `server.auth.custom` names. Raises `ManifestError`."""
    if not (import_path := manifest.server.auth and manifest.server.auth.custom):
        return None
    try:
        function = import_object(import_path, manifest.folder)
        inspect.signature(function).bind("credential", "request")
    except ImportFailed as error:
        problem = str(error)
    except (TypeError, ValueError):
        problem = f"'{import_path}' must be a function of a credential and a request"
    else:
        return function
    raise ManifestError([manifest.problem(("server", "auth", "custom"), problem)])
