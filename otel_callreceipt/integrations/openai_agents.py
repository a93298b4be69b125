"""The OpenAI Agents SDK: its Realtime session's events, and telling its model that `@effect` sent nothing.

The SDK hides a tool's exception behind one fixed sentence, which would invite the model to try again.
"""

import json
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from pydantic_core import to_jsonable_python

from ..core.errors import needs_extra
from ..effects.conventions import Convention, ambient, conventions, for_model
from ..effects.errors import EffectError
from ..tracing.call import Call, active
from .guard import Guard

with needs_extra("openai"):
    from agents import default_tool_error_function
    from agents.realtime import RealtimeModelEvent, RealtimeModelListener, RealtimeModelSendEvent
    from agents.realtime.model_inputs import (
        RealtimeModelSendAudio,
        RealtimeModelSendRawMessage,
        RealtimeModelSendToolOutput,
    )


def _told(error: EffectError) -> str:
    return json.dumps(to_jsonable_python(for_model(error), fallback=str), ensure_ascii=False)


class _WithContext(Convention):
    """A function that is given the SDK's context is the tool itself, so what it returns goes to the model."""

    def refuse(self, error: EffectError, context: Any) -> str:
        return _told(error)


class _OneToolCall(Convention):
    """Any other function may lie below the tool. It raises, and the refusal is kept in case the tool fails of it."""

    refusal: EffectError | None = None

    def refuse(self, error: EffectError, context: Any) -> Any:
        self.refusal = error
        raise error


conventions["agents"] = _WithContext()


class SessionWatcher(RealtimeModelListener):
    """Passes a session's traffic to `openai_realtime`, without consuming the application's events."""

    send: Callable[..., Any]

    def __init__(
        self,
        call: Call,
        received: Callable[[object], None],
        sent: Callable[[object], None],
        appended: Callable[[bytes], None],
        raised: Callable[[Exception], None],
        dropped: Callable[[], None],
    ) -> None:
        self._call, self._guard = call, Guard(call)
        self._received, self._sent, self._appended, self._raised = received, sent, appended, raised
        self._dropped = dropped
        self._tool_calls: dict[str, _OneToolCall] = {}  # those that have no output yet

    async def on_event(self, event: RealtimeModelEvent) -> None:
        if event.type == "exception":
            self._raised(event.exception)
        elif event.type == "end_of_stream":  # the server closed the socket in an orderly way
            self._dropped()
        if event.type != "raw_server_event":
            return
        self._received(event.data)
        with self._guard:
            item = event.data.get("item") or {}
            if item.get("type") == "function_call" and event.data["type"].startswith("response.output_item."):
                # Tools run in tasks that start from this one, whether or not it began inside the call.
                active.set(self._call)
                ambient.set(self._tool_calls.setdefault(item.get("call_id", ""), _OneToolCall()))

    async def sending(self, event: RealtimeModelSendEvent) -> None:
        with self._guard:
            if isinstance(event, RealtimeModelSendAudio):
                self._appended(event.audio)
            elif isinstance(event, RealtimeModelSendRawMessage):
                self._sent({"type": event.message["type"], **event.message.get("other_data", {})})
            elif isinstance(event, RealtimeModelSendToolOutput):
                error = self._tool_calls.pop(event.tool_call.call_id, _OneToolCall()).refusal
                if error and event.output == default_tool_error_function(None, error):  # type: ignore[arg-type]
                    event = replace(event, output=_told(error))
        await self.send(event)
