"""The only package that uses private names of pydantic-ai, httpx2 and the OpenAI and Anthropic SDKs for models.

Those libraries are pinned to a minor version for this reason. Some modules correct what providers send, where the
libraries have no public hook:

- `responses`: costs, tool arguments, and streams that end early.
- `chat_completions`, `chat_chunks`: the quirks of servers that are compatible with Chat Completions.
- `json_replies`: servers that answer a streamed request with plain JSON.
- `clients`: headers from the environment, and the setup of all these on the SDKs' clients.

The others are optimizations, which change nothing that a client, the store or a provider sees.
docs/operating/performance.md says what each one saves.

- `stream_tap`: passes text from the socket to the transcript without going through the SDK for each token.
- `transport`: an HTTP/1.1 transport that costs less for each chunk than httpx2's.
- `openai_requests`: skips the work that the OpenAI SDK repeats for each request.
- `steps`: skips pydantic-ai's hooks and event stream for an agent that has no capabilities.
- `wrappers`: skips the layers that pydantic-ai adds to each wrapper of a model.

This module re-exports the private functions of pydantic-ai that other packages need.
"""

from pydantic_ai._fallback import request_stream_until_first_event
from pydantic_ai._file_input import registered_media_type, unsupported_file_input
from pydantic_ai._output import types_from_output_spec
from pydantic_ai._utils import is_text_like_media_type

__all__ = [
    "is_text_like_media_type",
    "registered_media_type",
    "request_stream_until_first_event",
    "types_from_output_spec",
    "unsupported_file_input",
]
