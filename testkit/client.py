"""Reading answers the way a client does, for the tests of the router and of whole clusters."""

import http.client
from contextlib import contextmanager

import orjson

from testkit.cluster import HOST


def read_events(lines):
    """The data of each event, up to the [DONE] that must end a stream."""
    for line in filter(None, lines):
        assert line.startswith("data: "), line
        if line == "data: [DONE]":
            assert not any(lines), "events after [DONE]"
            return
        yield orjson.loads(line.removeprefix("data: "))
    raise AssertionError("the stream ended without [DONE]")


def path_for(body):
    return "/v1/chat/completions" if "messages" in body else "/v1/completions"


@contextmanager
def open_stream(server, **body):
    """An iterator over a request's events. Leaving the block closes the connection."""
    with server.http.stream("POST", path_for(body), json=body | {"stream": True}) as response:
        assert response.status_code == 200, response.read()
        yield read_events(response.iter_lines())


def stream(server, **body):
    with open_stream(server, **body) as events:
        return list(events)


def whole(server, **body):
    response = server.post(path_for(body), **body)
    assert response.status_code == 200, response.text
    return response.json()


def _choices(pieces, index):
    """`pieces` is a whole response or a stream's events."""
    pieces = [pieces] if isinstance(pieces, dict) else pieces
    assert not [piece for piece in pieces if "error" in piece], pieces[-1]
    return [choice for piece in pieces for choice in piece["choices"] if choice["index"] == index]


def text_of(pieces, index=0):
    return "".join(
        choice["text"]
        if "text" in choice
        else (choice.get("delta") or choice.get("message") or {}).get("content") or ""
        for choice in _choices(pieces, index)
    )


def tokens_of(pieces, index=0):
    return [token for choice in _choices(pieces, index) for token in choice.get("token_ids") or ()]


def finish_of(pieces, index=0):
    (reason,) = [choice["finish_reason"] for choice in _choices(pieces, index) if choice["finish_reason"]]
    return reason


def error_of(response, status):
    """The error object of a refusal, which must have OpenAI's shape."""
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    assert ("retry-after" in response.headers) == (status in (429, 503))
    return error


@contextmanager
def abandoned(server, **body):
    """Send a request and read nothing. Leaving the block closes the connection."""
    connection = http.client.HTTPConnection(HOST, server.port)
    try:
        connection.request("POST", path_for(body), orjson.dumps(body), server.headers)
        yield connection
    finally:
        connection.close()
