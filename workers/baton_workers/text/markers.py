"""Finding fixed strings in text that arrives in pieces."""

from collections.abc import Sequence


def find_marker(text: str, markers: Sequence[str], *, ended: bool) -> tuple[int, str | None]:
    """The leftmost marker and where it starts.

    Without one, the position is where a marker may yet start: the text before it is safe to pass on.
    """
    found = [(start, len(marker), marker) for marker in markers if (start := text.find(marker)) >= 0]
    if found:
        start, _, marker = min(found)
        return start, marker
    safe = len(text)
    for marker in () if ended else markers:
        start = text.find(marker[0], max(0, len(text) - len(marker) + 1), safe)
        while start >= 0 and not marker.startswith(text[start:]):
            start = text.find(marker[0], start + 1, safe)
        if start >= 0:
            safe = start
    return safe, None
