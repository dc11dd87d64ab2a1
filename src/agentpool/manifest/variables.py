"""Expands environment variables in a manifest, finds its secrets, and redacts them from text."""

from __future__ import annotations

import base64
import json
import os
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from io import StringIO
from pathlib import Path
from typing import Literal
from urllib.parse import quote, quote_plus, unquote

from agentpool.errors import ManifestProblem
from agentpool.manifest.document import DocumentItem, SourcePosition, read_text_file

_VARIABLE = re.compile(r"\$\$\{|\$\{(?P<name>[A-Za-z_]\w*)(?::-(?P<default>(?:[^{}]|\{[^{}]*\})*))?\}|\$\{")
_SECRET_NAME = re.compile(
    r"(?:key|token|secret|(?<![a-z])(?:pass|pat|auth|dsn)|passwd|password|passphrase|_pwd|credentials?)(?:[_-]?\d+)?$",
    re.I,
)
URL_SECRET = re.compile(
    r"://[^/@:\s]*:([^/\s]+)@|[?&](?:[\w-]*(?:key|token|secret|password|signature)|sig)=([^&#\s]+)", re.I
)
_URL_USER = re.compile(r"://(?:([^/@:\s]*:[^/\s]+)|([^/@:\s]{20,}))@")  # a long name with no password is a token
_SECRET_OPTION = re.compile(r"--[\w-]*(?:key|token|secret|password)[= ](?!-)(\S+)", re.I)
_PLAIN_HEADER = re.compile(
    r"accept(-.*)?|content-type|user-agent|(http-)?referer|origin|host|x-title|.*-(version|beta)", re.I
)
_CREDENTIAL = re.compile(r"key|token|secret|pass|auth|cookie|credential|session|signature", re.I)
_READABLE_LABEL = re.compile(r"[A-Z]?[a-z]{2,12}\d?(?:[ _-](?:[A-Z]?[a-z]{1,12}\d?|\d{1,2})){1,2}")  # such as eu-west-1
_WORD = re.compile(r"(?!.*(?i:[^aeiouy]{6}))(?:[A-Z]?[a-z]{1,15}|[A-Z]{1,15})|\d{1,12}")
_CREDENTIAL_LABEL = re.compile(
    r"""(?:
        (?:pass(?:word|wd|phrase)?|pwd|secret|token|key|credentials?|auth(?:orization)?|cookie|\bx-[\w-]+)
        (?:[ ](?:for|of)[ ]\S+|[ ]provided|["']?[\s,]+["']?value)?
        (?:[\\"'*]*\s*(?:=>|[:=>])|\\?["'],|[ ](?:is|was):?[ ]|[ ]\\?["'`])
      | (?:\bbearer|\bbasic|\btoken|passw(?:or)?d|identified[ ]by|--[\w-]*(?:key|secret))[ ]
      | (?:-u|--user)[ ]["']?[^\s:]+:
    )[\s\\"'`*\[]*\Z""",
    re.I | re.X,
)
_URL_START = re.compile(r"://[^/@:\s]*:\Z")
_PLACEHOLDERS = {"none", "null", "true", "false", "not-needed", "lm-studio", "sk-no-key-required"}
_SHORTEST_SECRET = 4
_SHORTEST_DISTINCTIVE = 8
REDACTED = "[redacted]"


def read_dotenv(folder: Path, environment: Mapping[str, str], problems: list[ManifestProblem]) -> dict[str, str]:
    """The variables that the folder's `.env` adds to an environment."""
    path = folder / ".env"
    if not path.is_file():
        return {}
    from dotenv.main import resolve_variables
    from dotenv.parser import parse_stream

    try:
        text = read_text_file(path)
    except OSError as error:
        raise SourcePosition(str(path)).error(f"cannot read this file: {error.strerror}") from None
    except UnicodeError:
        raise SourcePosition(str(path)).error("cannot read this; save it as UTF-8") from None
    bindings = list(parse_stream(StringIO(text)))
    for written, line in (binding.original for binding in bindings if binding.error):
        position = SourcePosition(str(path), line + written.count("\n", 0, len(written) - len(written.lstrip())))
        problems.append(position.problem("this line is ignored; write NAME=value, and close any quote", "warning"))
    values = resolve_variables([(binding.key, binding.value) for binding in bindings if binding.key], override=True)
    return {name: value for name, value in values.items() if value is not None and name not in environment}


def as_exported(text: str) -> str:
    """The text as a shell would export it. In a locale other than UTF-8, `os.environ` may reject it otherwise."""
    return os.fsdecode(text.encode(errors="surrogateescape"))


def expand(
    item: DocumentItem,
    environment: Mapping[str, str],
    problems: list[ManifestProblem],
    unset: Literal["error", "warning"],
) -> DocumentItem:
    """Replace `${NAME}` and `${NAME:-default}` in every string. An unset variable stays as it was written."""
    if item.is_map:
        return item.with_value(
            {key: expand(entry, environment, problems, unset) for key, entry in item.entries.items()}
        )
    if item.is_list:
        return item.with_value([expand(element, environment, problems, unset) for element in item.elements])
    if not isinstance(item.value, str) or "${" not in item.value:
        return item
    found: list[ManifestProblem] = []

    def substitute(match: re.Match[str]) -> str:
        name, default = match["name"], match["default"]
        if match[0] == "$${":
            return "${"
        if name is None:
            found.append(
                item.position.problem("'${' must start ${NAME} or ${NAME:-default}; write $${ to keep it as text")
            )
        elif default is not None:
            return environment.get(name) or _VARIABLE.sub(substitute, default)
        elif name in environment:
            return environment[name]
        else:
            advice = f"export it, put it in .env, or write ${{{name}:-default}}"
            found.append(item.position.problem(f"the variable {name} is not set; {advice}", unset))
        return match[0]

    text = _VARIABLE.sub(substitute, item.value)
    problems.extend(found)
    return replace(item, value=text, unexpanded=bool(found))


def escape_variables(item: DocumentItem) -> DocumentItem:
    """Escape `${` in every string, so that `expand` leaves the text as it is."""
    return item.map_strings(lambda text: text.replace("${", "$${"))


def find_secrets(document: DocumentItem, environment: Mapping[str, str]) -> frozenset[str]:
    """Collect API keys, header values, passwords in URLs, and the values of variables named like secrets.

    The result includes each secret's URL-quoted, JSON-escaped and `repr` forms.
    """
    texts = {*_secrets_in_document(document), *_secrets_in_variables(environment)}
    texts = {
        text.strip() for text in texts if len(text.strip()) >= _SHORTEST_SECRET and text.lower() not in _PLACEHOLDERS
    }
    return frozenset(form for text in texts for form in _encoded_forms(text))


def secrets_in_url(text: str) -> Iterator[str]:
    for match in URL_SECRET.finditer(text):
        yield from (match[1] or match[2], unquote(match[1] or match[2]))
    for match in _URL_USER.finditer(text):
        yield _basic_auth_token(unquote(match[1])) if match[1] else match[2]


def _encoded_forms(text: str) -> set[str]:
    data = text.encode(errors="replace")
    return {text, quote(data, safe=""), quote_plus(data), json.dumps(text)[1:-1], repr(text)[1:-1]}


def _basic_auth_token(user_and_password: str) -> str:
    return base64.b64encode(user_and_password.encode(errors="replace")).decode()


def _secrets_in_variables(variables: Mapping[str, str]) -> Iterator[str]:
    for name, value in variables.items():
        yield from secrets_in_url(value)
        if _SECRET_NAME.search(name):
            yield value
        elif name.startswith("OTEL_") and name.endswith("_HEADERS"):
            for header, _, text in (pair.partition("=") for pair in value.split(",")):
                yield from _secrets_in_header(header.strip(), unquote(text))


def _secrets_in_header(name: str, value: str) -> Iterator[str]:
    if _PLAIN_HEADER.fullmatch(name) or (
        _READABLE_LABEL.fullmatch(value) and not _CREDENTIAL.search(f"{name} {value}")
    ):
        return
    yield from (value, re.sub(r"(?i)^(bearer|basic|token) +", "", value))
    if name.lower() == "cookie":
        yield from (pair.partition("=")[2] for pair in value.split(";"))


def _secrets_in_document(document: DocumentItem) -> Iterator[str]:
    for item in document.descendants():
        yield from secrets_in_url(item.text or "")
        words = [item.get("command"), *item.get("args").children(), *item.get("mcp_servers").children()]
        yield from _SECRET_OPTION.findall(" ".join(word.text or "" for word in words))
        yield item.get("api_key").text or ""
        yield item.get("encryption_key").text or ""
        auth = item.get("auth")
        yield from (auth.get(key).text or "" for key in ("token", "password", "key", "client_secret"))
        for user, password in (("username", "password"), ("client_id", "client_secret")):
            if auth.get(password).text:
                yield _basic_auth_token(f"{auth.get(user).text or ''}:{auth.get(password).text}")
        yield from (entry.get("key").text or "" for entry in item.get("api_keys").children())
        yield from (trigger.get("secret").text or "" for trigger in item.get("triggers").children())
        yield from (item.get("slack").get(key).text or "" for key in ("bot_token", "app_token", "signing_secret"))
        yield item.get("webhook").text or ""
        yield item.get("jwt").get("secret").text or ""
        for name, header in (*item.get("headers").entries.items(), *item.get("extra_headers").entries.items()):
            yield from _secrets_in_header(name, header.text or "")
        for env in (item.get("env"), item.get("env_vars")):
            yield from _secrets_in_variables({name: value.text or "" for name, value in env.entries.items()})


def is_distinctive(secret: str) -> bool:
    """Whether a secret is unlikely to occur in ordinary text, unlike a word, a number or a short string."""
    if len(secret) < _SHORTEST_DISTINCTIVE:
        return False
    is_compound = re.search(r".(?:secret|token|password)|(?:secret|api)(?:key|pass)", secret, re.I)  # such as mysecret
    return bool(is_compound) or not _WORD.fullmatch(secret)


def redact(text: str, secrets: Collection[str], *, everywhere: bool = False) -> str:
    """Replace the secrets in a text with `[redacted]`.

    A secret that is not distinctive is replaced only where it follows a credential's label, as in `password=postgres`.
    With `everywhere`, meant for diagnostics, only short secrets need the label.
    """
    for secret in sorted((secret for secret in secrets if secret and secret in text), key=len, reverse=True):
        if is_distinctive(secret) or (everywhere and len(secret) >= _SHORTEST_DISTINCTIVE):
            text = text.replace(secret, REDACTED)
        else:
            text = re.sub(rf"(?<![^\W_]){re.escape(secret)}(?![^\W_])", _redact_if_credential, text)
    return text


def _redact_if_credential(match: re.Match[str]) -> str:
    text, start, end = match.string, match.start(), match.end()
    before = text[max(0, start - 80) : start]
    in_url = text.startswith("@", end) and _URL_START.search(before)
    is_next_key = re.match(r"""\\?["']\s*:|=""", text[end : end + 4])
    return REDACTED if in_url or (_CREDENTIAL_LABEL.search(before) and not is_next_key) else match[0]
