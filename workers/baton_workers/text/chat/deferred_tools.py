"""Shows a deferred tool where the conversation loads it, so that loading it leaves the cached prefix valid."""

from baton_protocol.conversation import Function, Message
from baton_workers.text.chat.tool_prompts import to_json


def place_tools(messages: list[Message], functions: list[Function]) -> tuple[list[Message], list[Function]]:
    """Return the messages with the definitions that they refer to, and the tools to list at the prompt's start."""
    listed = [function for function in functions if not function.defer_loading]
    if not listed:  # a template explains how to call tools only if it has some to list
        first_loaded = next((message.tool_references for message in messages if message.tool_references), [])
        listed = [function for function in functions if function.name in first_loaded]
    by_name = {function.name: function for function in functions}
    shown = {function.name for function in listed}

    def define(name: str) -> str:
        if name not in by_name:
            return f"{name} is not available."
        if name in shown:
            return f"{name} is defined above."
        shown.add(name)
        return to_json(by_name[name].model_dump(include={"name", "description", "parameters"}, exclude_none=True))

    def with_definitions(message: Message) -> Message:
        # GLM-5.2's template writes a tool reference in this form. The other models have no form of their own.
        *earlier, last = message.content or [""]
        lines = [last, "<tools>", *map(define, message.tool_references), "</tools>"]
        return message.model_copy(update={"content": [*earlier, "\n".join(filter(None, lines))]})

    return [with_definitions(message) if message.tool_references else message for message in messages], listed
