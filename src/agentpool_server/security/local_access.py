"""Local access to a daemon without `server.auth`: loopback addresses, and the admin key.

A loopback address does not prove who the caller is, since a proxy or a tunnel has one too. Reading the key's file,
which belongs to the daemon's user, does. `agentpool attach` imports this module, so it has to load quickly.
"""

from __future__ import annotations

import ipaddress
import os
import secrets
from collections.abc import Generator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from urllib.parse import urlsplit

from agentpool.user_state import admin_keys_folder


def admin_key_path(url: str) -> Path:
    parts = urlsplit(url)
    host = "127.0.0.1" if parts.hostname == "localhost" else parts.hostname or ""
    return admin_keys_folder() / f"{host.replace(':', '_')}-{parts.port or 80}"


def read_admin_key(url: str) -> str | None:
    """Return the key of the current user's daemon at this URL, if there is one."""
    try:
        return admin_key_path(url).read_text(encoding="ascii").strip() or None
    except (OSError, ValueError):
        return None


@contextmanager
def new_admin_key(url: str) -> Generator[None]:
    """Write a new key for the daemon at this URL, and delete it on exit."""
    path = admin_key_path(url)
    with suppress(OSError):  # a container's home may be read-only, and a daemon with `server.auth` needs no key
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w", encoding="ascii") as file:
            file.write(secrets.token_urlsafe(32))
    try:
        yield
    finally:
        with suppress(OSError):
            path.unlink()


def is_loopback(host: str) -> bool:
    address = parse_address(host)
    return host.lower() == "localhost" if address is None else address.is_loopback


@lru_cache
def host_name(host: str) -> str:
    try:
        return urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return ""


@lru_cache  # each request needs it several times
def parse_address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address
