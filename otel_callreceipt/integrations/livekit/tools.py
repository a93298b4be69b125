"""LiveKit shows a model the message of a `ToolError`, and hides that of any other exception."""

from functools import cache
from typing import Any

from livekit.agents import AgentSession, llm

from ...effects.conventions import Convention, conventions, for_model
from ...effects.errors import EffectError


@cache
def _as_tool_error(kind: type) -> type[llm.ToolError]:
    """Both at once, so that it reaches the model from any depth, and the application can still catch it."""
    return type(kind.__name__, (llm.ToolError, kind), {"__module__": kind.__module__})


class ToolErrors(Convention):
    def refuse(self, error: EffectError, context: Any) -> Any:
        if isinstance(error, llm.ToolError):
            raise error
        kind: type = type(error)
        told = _as_tool_error(kind)(str(for_model(error)))
        told.args = error.args  # only `message` holds the earlier result, which keeps it out of tracebacks
        vars(told).update(vars(error))
        raise told from None


TOOL_ERRORS = conventions["livekit"] = ToolErrors()


def tool_of(session: AgentSession[Any], name: str) -> object:
    """The tool with this name, if the application declared it."""
    return llm.ToolContext(session.tools).get_function_tool(name) or llm.ToolContext(
        session.current_agent.tools
    ).get_function_tool(name)
