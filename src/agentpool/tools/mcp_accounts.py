"""Asks a turn's user to sign in to an MCP server, and connects their account when they send the code.

A link can be forwarded, so it proves nothing about who signed in. Unless the browser showed the user's own credential,
its last page gives a code, and the account is connected only when the user sends that code in the conversation.
"""

from __future__ import annotations

import hashlib
import itertools
import re
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, TypeVar

from pydantic_ai.exceptions import ToolFailed

from agentpool.ids import new_id
from agentpool.manifest import Manifest
from agentpool.messages import as_text
from agentpool.store import connected_accounts, shared_timestamps
from agentpool.store.database import Database
from agentpool.tools.mcp_dialog import SignInNeeded, UserDialog

if TYPE_CHECKING:
    from agentpool.store.encryption import Cipher

T = TypeVar("T")

SIGN_IN_PATH = "/sign-in"
_CODE_ALPHABET = "ABCDEFGHJKLMNPQRSTUVWXYZ23456789"  # without I, O, 0 and 1, which look alike
_CODE = re.compile(r"\b[A-Z0-9]{5}-[A-Z0-9]{5}\b|^(?i:[A-Z0-9]{5}-[A-Z0-9]{5})$")  # among words, only in capitals


class SignInRefused(ToolFailed):
    """The user did not sign in. The message is for the model."""


class SignInImpossible(SignInRefused):
    """The caller is not one known person."""


def code_for(browser_secret: str) -> str:
    """The 50-bit code of a sign-in, which only the browser that made it can be shown."""
    digest = hashlib.sha256(f"code {browser_secret}".encode()).digest()
    letters = "".join(_CODE_ALPHABET[byte % len(_CODE_ALPHABET)] for byte in digest[:10])
    return f"{letters[:5]}-{letters[5:]}"


def hash_code(code: str) -> str:
    return hashlib.sha256(code.upper().encode()).hexdigest()


class AccountStore:
    """The pool's connected accounts, and the key of their tokens."""

    def __init__(self, database: Database, manifest: Manifest) -> None:
        self.database = database
        self.manifest = manifest
        self._cipher: Cipher | None = None

    def cipher(self) -> Cipher:
        """Raises `ManifestError` if there is no key, and none can be made."""
        from agentpool.store.encryption import cipher_for  # imports cryptography

        self._cipher = self._cipher or cipher_for(self.manifest, self.database)
        return self._cipher

    async def signed_in(self, request: Callable[[], Awaitable[T]], server_id: str, name: str, dialog: UserDialog) -> T:
        """Make a request, and again after each sign-in that it needs. A turn's calls share their sign-ins.

        Raises:
            SignInRefused: The user cannot sign in, or would not.
        """
        keys = (f"sign_in.{server_id}.{number}" for number in itertools.count())
        while True:
            try:
                return await request()
            except SignInNeeded as needed:
                if not dialog.caller.is_one_person:
                    raise SignInImpossible(
                        f"The MCP server {name!r} needs a sign-in, and this request does not say which user it is from."
                    ) from None
                dialog.remember(challenge_key(key := next(keys)), needed.challenge)
            await self._ask(key, server_id, name, dialog)

    async def _ask(self, key: str, server_id: str, name: str, dialog: UserDialog) -> None:
        interrupt_id = new_id("int")
        base_url = await shared_timestamps.public_url(self.database, self.manifest)
        url = f"{base_url}{SIGN_IN_PATH}/{interrupt_id}"
        lead = "" if key.endswith(".0") else f"{name} still needs a sign-in. "
        question = f"{lead}Open {url} to sign in to {name}. If the last page shows a code, send it as your reply."
        arguments = {"question": question, "url": url, "server": name, "server_id": server_id}
        answer = dialog.ask(key, "sign_in", arguments, interrupt_id)
        reply = as_text(answer.value or "").strip()
        if answer.approved and (code := _CODE.search(reply)):
            await self.database.write(connected_accounts.confirm_by_code, dialog.caller, server_id, hash_code(code[0]))
        elif not answer.approved or reply.lower().strip(".!") not in ("", "done"):
            reason = f"They replied: {reply}" if answer.approved else answer.note or ""
            raise SignInRefused(f"The user did not sign in to {name}, so its tools cannot be used. {reason}".strip())


def challenge_key(interrupt_key: str) -> str:
    """The journal key of the challenge that led to a sign-in."""
    return f"{interrupt_key}.challenge"
