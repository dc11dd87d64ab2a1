"""The user's own function from a credential to a caller."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from agentpool.errors import ManifestError
from agentpool.manifest import ImportFailed, Manifest, import_object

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
