"""Token ids and log-probabilities, from a stream of Chat Completions.

The ids are additions of vLLM's and llama.cpp's to that API, which pydantic-ai does not pass on.
"""

import msgspec
from msgspec import Struct

from forkback.trace.messages import Tokens


class _Token(Struct):
    logprob: float
    id: int | None = None


class _Logprobs(Struct):
    content: list[_Token] | None = None


class _Choice(Struct):
    token_ids: list[int] | None = None
    logprobs: _Logprobs | None = None


class _Chunk(Struct):
    prompt_token_ids: list[int] | None = None
    choices: list[_Choice] | None = None


_decoder = msgspec.json.Decoder(_Chunk)


class TokenTap:
    def __init__(self) -> None:
        self._chunks: list[_Chunk] = []
        self._is_readable = True

    def hear(self, line: bytes) -> bytes:
        """Read one line of the stream, and pass it on as it is."""
        if line.startswith(b"data:") and (b'token_ids"' in line or b'"logprob"' in line):
            try:
                self._chunks.append(_decoder.decode(line.removeprefix(b"data:")))
            except msgspec.DecodeError:
                self._is_readable = False
        return line

    def tokens(self) -> Tokens | None:
        """None if a chunk had another shape, as a list with a gap would mislead a trainer."""
        choices = [chunk.choices[0] for chunk in self._chunks if chunk.choices]
        scored = [
            token for each in choices if each.logprobs for token in each.logprobs.content or ()
        ]
        ids = [token for each in choices for token in each.token_ids or ()]
        tokens = Tokens(
            tuple(next(filter(None, (chunk.prompt_token_ids for chunk in self._chunks)), ())),
            tuple(ids or (token.id for token in scored if token.id is not None)),
            tuple(token.logprob for token in scored),
        )
        return tokens if self._is_readable and tokens != Tokens() else None
