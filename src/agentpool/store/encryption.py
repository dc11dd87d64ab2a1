"""Encrypts values for the database, with a key that is kept elsewhere."""

from __future__ import annotations

import os
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from agentpool.errors import ManifestError
from agentpool.manifest import Manifest
from agentpool.store.database import Database
from agentpool.user_state import encryption_folder

_NONCE_SIZE = 12
_ADVICE = "set storage.encryption_key to a secret of at least 32 characters, as from `openssl rand -hex 32`"


class Cipher:
    """AES-GCM. A value decrypts only under the name that it was encrypted for, so it cannot be moved to another row."""

    def __init__(self, secret: bytes) -> None:
        self._aes = AESGCM(HKDF(SHA256(), length=32, salt=None, info=b"agentpool/store/1").derive(secret))

    def encrypt(self, name: str, value: str) -> bytes:
        nonce = secrets.token_bytes(_NONCE_SIZE)
        return nonce + self._aes.encrypt(nonce, value.encode(), name.encode())

    def decrypt(self, name: str, stored: bytes) -> str | None:
        """None if the value was encrypted with another key, or has been changed."""
        try:
            return self._aes.decrypt(stored[:_NONCE_SIZE], stored[_NONCE_SIZE:], name.encode()).decode()
        except (InvalidTag, ValueError):
            return None


def cipher_for(manifest: Manifest, database: Database) -> Cipher:
    """Uses `storage.encryption_key`, or else this machine's key, which is made on first use. Raises `ManifestError`."""
    if key := manifest.storage.encryption_key:
        return Cipher(key.encode(errors="surrogatepass"))
    if database.is_server:
        problem = "replicas need one key for users' OAuth tokens"
    elif database.path is None:
        return Cipher(secrets.token_bytes(32))
    else:
        try:
            return Cipher(_machine_key(encryption_folder()))
        except OSError as error:
            problem = f"the key for users' OAuth tokens cannot be kept in {encryption_folder()} ({error.strerror})"
    raise ManifestError([manifest.problem(("storage",), f"{problem}; {_ADVICE}")])


def _machine_key(folder: Path) -> bytes:
    path = folder / "key"
    if not path.exists():
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        # Linked into place when it is whole, so that processes that start together all read the same key.
        with tempfile.NamedTemporaryFile(dir=folder) as draft, suppress(FileExistsError):
            draft.write(secrets.token_hex(32).encode())
            draft.flush()
            os.fsync(draft.fileno())
            os.link(draft.name, path)
    if len(key := path.read_bytes().strip()) < 32:
        raise OSError(0, "its file `key` is too short")
    return key
