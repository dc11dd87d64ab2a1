"""Imports the user's code that a manifest names: middleware, listeners, capabilities and the sign-in function."""

from __future__ import annotations

import inspect
import json
import logging
from collections.abc import Callable, Collection, Generator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, cast, get_args

from pydantic import PydanticUserError
from pydantic_ai import UserError
from pydantic_ai.capabilities import CAPABILITY_TYPES, AbstractCapability

from agentpool.errors import AgentPoolError, InvalidRequest, ManifestError, ManifestProblem
from agentpool.manifest import ImportFailed, Manifest, import_object, redact
from agentpool.manifest.document import Loc
from agentpool.manifest.nodes import CapabilityConfig, MiddlewareConfig
from agentpool.manifest.values import suggest
from agentpool.messages import as_text
from agentpool.nodes.hooks import HOOKS, Listener, Listeners, Middleware, RunCompletedNotice, ToolExecutedNotice, Topic
from agentpool.nodes.plan import UserFunction, accepts_arguments

logger = logging.getLogger(__name__)

SignIn = Callable[[str, Any], object]
"""The user's function from a credential and a request to a caller."""

_MAX_LOGGED_LENGTH = 500
# These capabilities' attempts would multiply those of the retry policy. Each is listed with its replacement.
_RETRYING_CAPABILITIES = {"RetryOnModelErrors": "`resilience`", "ModelFallback": "a model of the type fallback"}


class ProblemCollector:
    """Records errors as problems with a position in the manifest, so that a build can continue after them."""

    def __init__(self, manifest: Manifest, base: Loc = ()) -> None:
        self.found: list[ManifestProblem] = []
        self._manifest = manifest
        self._base = base

    @contextmanager
    def at(self, *loc: str | int) -> Generator[None]:
        """Record an error that the block raises, at this location below `base`."""
        try:
            yield
        except (AgentPoolError, UserError, PydanticUserError) as error:
            self.found.append(self._manifest.problem((*self._base, *loc), str(error).splitlines()[0]))


class ExtensionLoader:
    """Loads middleware and listeners. It records each mistake in `problems`, and continues."""

    def __init__(self, manifest: Manifest) -> None:
        self.problems = ProblemCollector(manifest)
        self._manifest = manifest

    def pool_middleware(self) -> tuple[Middleware, ...]:
        return self._load_middleware(self._manifest.middleware, self._manifest.folder)

    def middleware_of(self, name: str) -> tuple[Middleware, ...]:
        section = next(key for key in ("agents", "teams", "graphs") if name in getattr(self._manifest, key))
        configs = getattr(self._manifest, section)[name].middleware
        return self._load_middleware(configs, self._manifest.folder_of(name), section, name)

    def listeners(self) -> Listeners:
        listeners = Listeners()
        for topic in get_args(Topic):
            for index, path in enumerate(getattr(self._manifest.listeners, topic)):
                with self.problems.at("listeners", topic, index):
                    listeners.add(topic, UserFunction.of(import_object(path, self._manifest.folder)))
        for name, config in self._manifest.node_configs.items():
            if config.event_handlers:
                log = _logging_listener(name, self._manifest.secrets, detailed="detailed" in config.event_handlers)
                listeners.add("tool_executed", log)
                listeners.add("run_completed", log)
        return listeners

    def _load_middleware(self, configs: Sequence[MiddlewareConfig], folder: Path, *loc: str) -> tuple[Middleware, ...]:
        layers: list[Middleware] = []
        for index, config in enumerate(configs):
            with self.problems.at(*loc, "middleware", index):
                layers.append(_import_middleware(config, folder))
        return tuple(layers)


def build_capability(config: CapabilityConfig, folder: Path) -> AbstractCapability[Any]:
    """Raises `ImportFailed` or `InvalidRequest`."""
    name = config.type
    if name in _RETRYING_CAPABILITIES:
        replacement = _RETRYING_CAPABILITIES[name]
        raise InvalidRequest(f"'{name}' would repeat requests behind the retry policy's back; use {replacement}")
    if name in CAPABILITY_TYPES:
        return _call_factory(name, CAPABILITY_TYPES[name].from_spec, config.args)
    if not is_import_path(name):
        raise InvalidRequest(f"pydantic-ai has no capability '{name}'; {suggest(name, CAPABILITY_TYPES)}")
    found: object = _import_instance(name, config.args, folder)
    if not isinstance(found, AbstractCapability):
        raise InvalidRequest(f"'{name}' is no capability; subclass pydantic_ai.capabilities.AbstractCapability")
    return cast("AbstractCapability[Any]", found)


def import_sign_in(manifest: Manifest) -> SignIn | None:
    """Import the function that `server.auth.custom` names. Raises `ManifestError`."""
    if not (import_path := manifest.server.auth and manifest.server.auth.custom):
        return None
    try:
        function = import_object(import_path, manifest.folder)
        if accepts_arguments(function, 2):
            return function
        problem = f"'{import_path}' must be a function of a credential and a request"
    except ImportFailed as error:
        problem = str(error)
    raise ManifestError([manifest.problem(("server", "auth", "custom"), problem)])


def _import_middleware(config: MiddlewareConfig, folder: Path) -> Middleware:
    if config.import_path:
        found = import_object(path := config.import_path, folder)
        if inspect.isfunction(found) and not config.args and len(inspect.signature(found).parameters) == 2:
            with suppress(InvalidRequest):  # it may be a factory whose parameters have defaults
                return Middleware.of(_call_factory(path, found, {}))
            raise InvalidRequest(f"'{path}' is one hook, so say which: write {{before: {path}}}, or after, or on_error")
        return Middleware.of(_import_instance(path, config.args, folder))
    return Middleware(**{hook: import_object(path, folder) for hook in HOOKS if (path := getattr(config, hook))})


def _import_instance(path: str, args: dict[str, Any], folder: Path) -> Any:
    """The object at an import path. A class or function there is called with `args`."""
    found = import_object(path, folder)
    if inspect.isclass(found) or inspect.isroutine(found):
        return _call_factory(path, found, args)
    if args:
        raise InvalidRequest(f"'{path}' is neither a class nor a function, so it takes no 'args'; remove them")
    return found


def _call_factory(name: str, factory: Callable[..., Any], args: dict[str, Any]) -> Any:
    try:
        return factory(**args)
    except Exception as error:
        raise InvalidRequest(f"calling '{name}' with its 'args' raised {type(error).__name__}: {error}") from error


def _logging_listener(node: str, secrets: Collection[str], *, detailed: bool) -> Listener:
    """The listener for a node's `event_handlers`, which logs its tool calls and answers."""
    secrets = {*secrets, *(json.dumps(secret, ensure_ascii=False)[1:-1] for secret in secrets)}  # as in arguments

    def quoted(value: object) -> str:
        """Redacts first, because a secret would not be recognized once it is cut or escaped."""
        return repr(redact(as_text(value), secrets)[:_MAX_LOGGED_LENGTH])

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


def is_import_path(name: str) -> bool:
    return "." in name or ":" in name
