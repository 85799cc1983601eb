"""Tokens to text, one at a time: no broken UTF-8, and nothing of a stop string."""

import codecs
from collections.abc import Collection, Sequence

from baton_workers.text.markers import find_marker

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class Detokenizer:
    def __init__(
        self, pieces: Sequence[bytes], hidden: Collection[int] = (), stops: Sequence[str] = (), keep_stop: bool = False
    ) -> None:
        self._pieces, self._hidden, self._keep_stop = pieces, hidden, keep_stop
        self._stops = [stop for stop in stops if stop]
        self._utf8 = _Utf8Decoder(errors="replace")
        self._held = ""  # may be the start of a stop string
        self.length = 0  # characters decoded so far, the held ones included
        self.stopped = False

    def add(self, token: int | None, *, last: bool = False, may_stop: bool = True) -> str:
        """The text that is now certain. `last` brings out all that was held back."""
        data = b"" if token is None or token in self._hidden else self._pieces[token]
        text = self._utf8.decode(data, last)
        self.length += len(text)
        if not self._stops:
            return text
        text, start = self._held + text, 0
        while True:
            offset, stop = find_marker(text[start:], self._stops, ended=last)
            end = start + offset
            if stop is None:
                self._held = text[end:]
                return text[:end]
            if may_stop:
                self.stopped = True
                return text[:end] + (stop if self._keep_stop else "")
            start = end + 1
