"""Environment variables in a manifest, and the secrets that they carry."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from io import StringIO
from pathlib import Path
from typing import Literal
from urllib.parse import unquote

from agentpool.errors import Problem
from agentpool.manifest.encoding import line_of, read_written
from agentpool.manifest.tree import Item, Place

_VARIABLE = re.compile(r"\$\$\{|\$\{(?P<name>[A-Za-z_]\w*)(?::-(?P<default>(?:[^{}]|\{[^{}]*\})*))?\}|\$\{")
_SECRET_NAME = re.compile(r"(?:key|token|secret|(?<![a-z])pass|passwd|password|credentials?)(?:[_-]?\d+)?$", re.I)
URL_SECRET = re.compile(r"://[^/@:\s]*:([^/\s]+)@|[?&][\w-]*(?:key|token|secret|password)=([^&#\s]+)", re.I)
_PLAIN_HEADER = re.compile(r"accept(-.*)?|content-type|user-agent|(http-)?referer|x-title|.*-(version|beta)", re.I)
# Shorter values are stand-ins such as "none" or "unused"; redacting them would mangle ordinary text.
_SHORTEST_SECRET = 8


def read_dotenv(folder: Path, environment: Mapping[str, str], problems: list[Problem]) -> dict[str, str]:
    """The variables that the folder's `.env` adds to an environment."""
    path = folder / ".env"
    if not path.is_file():
        return {}
    from dotenv.main import resolve_variables
    from dotenv.parser import parse_stream

    try:
        text = read_written(path)
    except OSError as error:
        raise Place(str(path)).error(f"cannot read this file: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise Place(str(path), line_of(error)).error("cannot read this; save it as UTF-8") from None
    bindings = list(parse_stream(StringIO(text)))
    for written, line in (binding.original for binding in bindings if binding.error):
        place = Place(str(path), line + written.count("\n", 0, len(written) - len(written.lstrip())))
        problems.append(place.problem("this line is ignored; write NAME=value, and close any quote", "warning"))
    values = resolve_variables([(binding.key, binding.value) for binding in bindings if binding.key], override=True)
    return {name: value for name, value in values.items() if value is not None and name not in environment}


def as_exported(text: str) -> str:
    """What a shell would put in the environment for this text, which a locale other than UTF-8 may not hold."""
    return os.fsdecode(text.encode(errors="surrogateescape"))


def expand(
    item: Item, environment: Mapping[str, str], problems: list[Problem], unset: Literal["error", "warning"]
) -> Item:
    """Replace `${NAME}` and `${NAME:-default}` in every string. An unset variable stays as it was written."""
    if item.is_map:
        return item.holding({key: expand(entry, environment, problems, unset) for key, entry in item.entries.items()})
    if item.is_list:
        return item.holding([expand(element, environment, problems, unset) for element in item.elements])
    if not isinstance(item.value, str) or "${" not in item.value:
        return item
    found: list[Problem] = []

    def substitute(match: re.Match[str]) -> str:
        name, default = match["name"], match["default"]
        if match[0] == "$${":
            return "${"
        if name is None:
            found.append(
                item.place.problem("'${' must start ${NAME} or ${NAME:-default}; write $${ to keep it as text")
            )
        elif default is not None:
            return environment.get(name) or _VARIABLE.sub(substitute, default)
        elif name in environment:
            return environment[name]
        else:
            advice = f"export it, put it in .env, or write ${{{name}:-default}}"
            found.append(item.place.problem(f"the variable {name} is not set; {advice}", unset))
        return match[0]

    text = _VARIABLE.sub(substitute, item.value)
    problems.extend(found)
    return replace(item, value=text, unexpanded=bool(found))


def find_secrets(document: Item, environment: Mapping[str, str]) -> frozenset[str]:
    """API keys, header values, passwords in URLs, and the values of variables that are named like secrets."""
    texts = [*_secrets_in(document), *(value for name, value in environment.items() if _SECRET_NAME.search(name))]
    return frozenset(text for text in texts if len(text) >= _SHORTEST_SECRET)


def _secrets_in(document: Item) -> Iterator[str]:
    for item in document.descendants():
        for match in URL_SECRET.finditer(item.text or ""):
            yield from (match[1] or match[2], unquote(match[1] or match[2]))
        yield item.get("api_key").text or ""
        yield from (item.get("auth").get(key).text or "" for key in ("token", "password", "key", "client_secret"))
        yield from (entry.get("key").text or "" for entry in item.get("api_keys").children())
        yield from (trigger.get("secret").text or "" for trigger in item.get("triggers").children())
        yield item.get("webhook").text or ""
        yield item.get("jwt").get("secret").text or ""
        for name, header in (*item.get("headers").entries.items(), *item.get("extra_headers").entries.items()):
            if not _PLAIN_HEADER.fullmatch(name):
                yield from (header.text or "", re.sub(r"(?i)^(bearer|basic|token) +", "", header.text or ""))
        for env in (item.get("env"), item.get("env_vars")):
            yield from (value.text or "" for name, value in env.entries.items() if _SECRET_NAME.search(name))


def redact(text: str, secrets: Collection[str]) -> str:
    """The text with every secret blanked."""
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, "[redacted]")
    return text
