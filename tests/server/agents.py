"""What the tests of the Responses and Messages APIs share."""

import json

from baton_protocol.errors import ApiError

WEATHER = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}


def call(name, **arguments):
    """A call as GLM writes it."""
    pairs = "".join(f"<arg_key>{key}</arg_key><arg_value>{value}</arg_value>" for key, value in arguments.items())
    return f"<tool_call>{name}{pairs}</tool_call>"


def last_prompt(worker):
    return worker.engine.jobs[-1].prompt.tolist()


def fail_every_few_tokens(worker):
    worker.engine.stall_after, worker.engine.failure = 6, ApiError(500, "The engine failed.")


def named_events(lines):
    """Each event's data. Its `event` line must name its type."""
    lines = filter(None, lines)
    for name in lines:
        data = json.loads(next(lines).removeprefix("data: "))
        assert name == f"event: {data['type']}"
        yield data
