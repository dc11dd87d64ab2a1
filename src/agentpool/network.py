"""What all outgoing HTTP clients share: proxy and TLS settings from the environment, and connection error messages."""

from __future__ import annotations

import logging
import os
import re
import socket
import ssl
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import urlsplit

from agentpool.open_files import is_shortage

logger = logging.getLogger(__name__)

PROXY_NEEDS_CREDENTIALS = (
    "the proxy wants credentials (HTTP 407); put a user and a password in the URL in HTTPS_PROXY or HTTP_PROXY"
)

_PROXY_VARIABLES = ("http_proxy", "https_proxy", "all_proxy")


def normalize_network_environment() -> None:
    """Translate other programs' settings into the ones that httpx2, OpenSSL and the providers' SDKs read."""
    environment = os.environ
    bundle = environment.get("REQUESTS_CA_BUNDLE") or environment.get("CURL_CA_BUNDLE")
    if bundle and not (environment.get("SSL_CERT_FILE") or environment.get("SSL_CERT_DIR")):
        if Path(bundle).exists():
            environment["SSL_CERT_DIR" if Path(bundle).is_dir() else "SSL_CERT_FILE"] = bundle
        else:
            logger.warning("%s, named by REQUESTS_CA_BUNDLE or CURL_CA_BUNDLE, does not exist", bundle)
    for name in (*_PROXY_VARIABLES, *map(str.upper, _PROXY_VARIABLES)):
        if (proxy := environment.get(name, "")).startswith("socks://"):  # as GNOME writes it
            environment[name] = proxy.replace("socks", "socks5", 1)


def connection_problem(error: BaseException) -> str | None:
    """Explain a request that failed because of TLS, a proxy, a redirect or DNS. The text holds no secret."""
    if is_local_shortage(error):
        return "this server has run out of open files or memory"
    for cause in causes(error):
        if isinstance(cause, ssl.SSLCertVerificationError):
            reason = (getattr(cause, "verify_message", None) or "not trusted").rstrip(".")
            advice = "; name its authority in SSL_CERT_FILE" if re.search("self.signed|issuer", reason) else ""
            return f"the TLS handshake failed, as the server's certificate was refused ({reason}){advice}"
        if isinstance(cause, ssl.SSLError) and not isinstance(cause, ssl.SSLWantReadError | ssl.SSLWantWriteError):
            reason = (getattr(cause, "reason", None) or type(cause).__name__).lower().replace("_", " ")
            advice = "; the server may speak plain http://" if re.search("wrong version|record layer", reason) else ""
            return f"the TLS handshake failed ({reason}){advice}"
        if isinstance(cause, socket.gaierror):
            return "the host name was not found"
        if type(cause).__name__ == "ProxyError":  # of httpx2, httpx or websockets
            status = re.search(r"\b[1-5]\d\d\b", str(cause))
            if status and status[0] == "407":
                return PROXY_NEEDS_CREDENTIALS
            return f"the proxy refused the connection{f' (HTTP {status[0]})' if status else ''}"
        response = getattr(cause, "response", None)
        if isinstance(code := getattr(response, "status_code", None), int) and (
            problem := status_problem(code, getattr(response, "headers", {}).get("location"))
        ):
            return problem
    return None


def status_problem(status: int, location: str | None = None) -> str | None:
    """Explain a status that means the request did not reach the service: a redirect, or a proxy's 407."""
    if status == 407:
        return PROXY_NEEDS_CREDENTIALS
    if status not in (301, 302, 303, 307, 308):
        return None
    try:
        url = urlsplit(location or "")
        target = url._replace(netloc=url.netloc.rpartition("@")[2], query="", fragment="").geturl()
    except ValueError:
        target = ""
    return f"the server redirects (HTTP {status}){f' to {target}' if target else ''}; configure the new address"


def is_permanent(error: BaseException) -> bool:
    """Whether retrying is useless, because a certificate was refused or a proxy needs credentials."""
    refused = any(isinstance(cause, ssl.SSLCertVerificationError) for cause in causes(error))
    return refused or connection_problem(error) == PROXY_NEEDS_CREDENTIALS


def is_local_shortage(error: BaseException) -> bool:
    """Whether a request failed for a lack in this process, which says nothing about the other server."""
    return any(map(is_shortage, causes(error)))


def causes(error: BaseException) -> Iterator[BaseException]:
    """The error, and all that led to it."""
    pending, seen = [error], set[int]()
    while pending:
        if id(cause := pending.pop()) in seen:
            continue
        seen.add(id(cause))
        yield cause
        if earlier := cause.__cause__ or cause.__context__:
            pending.append(earlier)
        pending.extend(getattr(cause, "exceptions", ()))
