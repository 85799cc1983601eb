"""Tokens to text, one at a time: no broken UTF-8, and nothing of a stop string."""

import codecs
from collections.abc import Collection, Sequence

from baton_workers.text.markers import find_marker

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class Detokenizer:
    def __init__(self, pieces: Sequence[bytes], hidden: Collection[int] = ()) -> None:
        self._pieces, self._hidden = pieces, hidden
        self._utf8 = _Utf8Decoder(errors="replace")
        self.length = 0  # characters decoded so far

    def add(self, token: int | None, *, last: bool = False) -> str:
        """The characters that are now whole. `last` brings out a broken one."""
        data = b"" if token is None or token in self._hidden else self._pieces[token]
        text = self._utf8.decode(data, last)
        self.length += len(text)
        return text


class StopStrings:
    def __init__(self, stops: Sequence[str], keep_stop: bool = False) -> None:
        self._stops, self._keep_stop = [stop for stop in stops if stop], keep_stop
        self._held = ""  # may be the start of a stop string
        self.stopped: str | None = None  # by which of them

    def add(self, text: str, *, last: bool = False, may_stop: bool = True) -> str:
        """The text that is now certain. `last` brings out all that was held back."""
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
                self._held, self.stopped = "", stop
                return text[:end] + (stop if self._keep_stop else "")
            start = end + 1
