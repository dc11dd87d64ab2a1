"""Measures how deeply JSON is nested without parsing it, in constant memory."""

from __future__ import annotations

from itertools import accumulate

from agentpool.errors import InvalidRequest

_SLICE = 2**16
_PADDING = b" \t\r\n\xef\xbb\xbf"
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")  # as signed bytes, one level down or up
_IRRELEVANT = bytes(set(range(256)) - set(b'[]{}"'))


class JsonDepthMeter:
    """Follows one document, which may arrive in pieces. One that opens with no bracket is let be."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._depth = 0
        self._is_json: bool | None = None
        self._in_string = False
        self._escape = b""

    def check(self, data: bytes) -> None:
        """Take the next piece. Raises `InvalidRequest` once the document is too deep."""
        for start in range(0, len(data), _SLICE):
            piece = data[start : start + _SLICE]
            if self._is_json is None and (opening := piece.lstrip(_PADDING)):
                self._is_json = opening.startswith((b"[", b"{"))
            if self._is_json:
                self._descend(self._brackets_in(piece))

    def _brackets_in(self, piece: bytes) -> bytes:
        """Those outside strings, as steps."""
        piece = (self._escape + piece).replace(b"\\\\", b"").replace(b'\\"', b"")
        self._escape = b"\\" if piece.endswith(b"\\") else b""
        parts = piece.translate(_STEPS, _IRRELEVANT).split(b'"')
        outside = parts[self._in_string :: 2]
        self._in_string ^= len(parts) % 2 == 0
        return b"".join(outside)

    def _descend(self, steps: bytes) -> None:
        downs, depths = steps.count(1), accumulate(memoryview(steps).cast("b"), initial=self._depth)
        if self._depth + downs > self._limit and max(depths) > self._limit:
            raise InvalidRequest(f"The JSON is nested over {self._limit} deep, which server.max_json_depth allows.")
        self._depth += 2 * downs - len(steps)
