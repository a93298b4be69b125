"""`attach`: a session's call, from its start to its end."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from livekit import rtc
from livekit.agents import AgentSession, CloseEvent, CloseReason, JobContext, get_job_context
from livekit.agents.voice.room_io import RoomIO

from ...core.events import AnsweredBy, Response
from ...core.policy import Policy
from ...runtime import Path
from ...tracing.call import Call
from ..audio import AUDIO_GATES, load_model
from ..watch import Watch
from .room import Presence
from .taps import InputTap, OutputTap
from .tools import TOOL_ERRORS, tool_of

LINGER_SECONDS = 30  # how long a finished call waits for its job's shutdown callbacks to begin
_CALLBACK_SECONDS = 2  # and for them to end
_RESPONSES: dict[str, Response] = {"done": "ok", "error": "error", "cancelled": "cancelled"}
_ANSWERS: dict[str, AnsweredBy] = {
    "human": "human",
    "machine-ivr": "ivr",
    "machine-vm": "voicemail",
    "machine-unavailable": "voicemail",
}


def attach(
    session: AgentSession[Any],
    call_id: str,
    *,
    workflow: str | None = None,
    policy: Policy | Path | None = None,
    tags: Mapping[str, str] | None = None,
) -> Call:
    """Give the session's call a receipt. Use it before dialling and before `session.start`.

    It starts the call, makes it current here and in the session's tools, and closes it after the session. If the
    application has this call open already, that one is used, and stays the application's to close.
    The other arguments are those of `call()`.
    """
    if not isinstance(session, AgentSession):
        raise TypeError(f"attach() needs an AgentSession first, and was given {type(session).__name__}")
    watch = Watch(call_id, TOOL_ERRORS, workflow, policy, tags)
    with watch.guard:
        load_model()
        _Session(session, watch)
    return watch.call


class _Session:
    def __init__(self, session: AgentSession[Any], watch: Watch) -> None:
        self._session, self._watch, self._call = session, watch, watch.call
        self._job = get_job_context(required=False)
        self._presence: Presence | None = None
        self._output: OutputTap | None = None
        self._detector: object = None
        watch.call.before_closing.append(watch.guard(self._release))
        handlers: dict[Any, Any] = {
            "close": self._closed,
            "agent_state_changed": self._advance,
            "speech_created": self._advance,
            "user_input_transcribed": self._transcribed,
            "tool_execution_updated": self._tool,
        }
        for event, handler in handlers.items():
            session.on(event, watch.guard(handler))
        self._notice_hang_up()
        if self._job:
            self._follow_job(self._job)
        if session.agent_state != "initializing":  # attached late
            self._advance(None)
            if self._output and self._output.sink.captured_playout_segments:
                self._call.missing(*AUDIO_GATES)

    def _advance(self, event: object) -> None:
        """Both events come from the context in which the session is about to make its tasks."""
        session, watch = self._session, self._watch
        if watch.over:
            return
        watch.enter()
        if not watch.started and session.agent_state != "initializing":
            watch.start(own_detector=True)
        self._look()
        source = outermost = session.input.audio
        while source and not isinstance(source, InputTap):
            source = source.source
        if watch.started and outermost and not source:
            session.input.audio = InputTap(outermost, watch.guard(self._caller_audio), watch.guard(self._switched))

    def _switched(self) -> None:
        """An input is also detached when another replaces it, and audio is then still owed."""
        self._watch.listen(self._session.input.audio_enabled)

    def _look(self) -> None:
        """Follow what a session changes without an event."""
        session, watch = self._session, self._watch
        sink = session.output.audio
        while sink and sink.next_in_chain:
            sink = sink.next_in_chain
        if sink and not (self._output and self._output.sink is sink):
            self._release()
            self._output = OutputTap(sink, watch)
        if self._output and (speech := session.current_speech):
            self._output.allow_interruptions(speech.allow_interruptions)
        if session.amd and session.amd is not self._detector:
            self._detector = session.amd
            session.amd.on("amd_prediction", watch.guard(self._answered))
        if room_io := self._room_io():
            if not (self._presence and self._presence.room is room_io.room):
                self._presence = Presence(room_io.room, watch)
            if room_io.linked_participant:
                self._presence.link(room_io.linked_participant)

    def _room_io(self) -> RoomIO | None:
        with suppress(RuntimeError):
            return self._session.room_io
        return None

    def _caller_audio(self, frame: rtc.AudioFrame) -> None:
        if self._watch.over:
            return
        self._look()
        if not (self._watch.connected or self._room_io()):
            self._watch.connect()
        self._watch.hear(frame.data, frame.sample_rate, frame.num_channels)

    def _transcribed(self, event: Any) -> None:
        if event.is_final and event.transcript.strip():
            self._watch.words()

    def _answered(self, event: Any) -> None:
        self._call.record("call.answered", answered_by=_ANSWERS.get(event.category.value, "unknown"))

    def _tool(self, event: Any) -> None:
        update = event.update
        if update.type == "tool_call_started":
            wanted = update.function_call
            self._watch.tool_started(wanted.call_id, wanted.name, tool_of(self._session, wanted.name))
        elif update.type == "tool_call_ended":
            self._watch.tool_ended(update.call_id, _RESPONSES[update.status])

    def _notice_hang_up(self) -> None:
        """The `close` event waits for running tools, and never comes from a session that did not start."""
        aclose = self._session.aclose

        async def closing() -> None:
            self._watch.leave(certain=True)
            try:
                await aclose()
            finally:
                with self._watch.guard:
                    self._closed(None)

        self._session.aclose = closing  # type: ignore[method-assign]

    def _closed(self, event: CloseEvent | None) -> None:
        if self._watch.over:
            return
        # Closing waits its turn, so that the application's own handlers can still expect outcomes.
        asyncio.get_running_loop().call_later(LINGER_SECONDS if self._job else 0, self._watch.close)
        self._release()
        self._watch.end("failed" if event and event.reason == CloseReason.ERROR else None)

    def _release(self) -> None:
        if self._output:
            self._output.release()

    def _follow_job(self, job: JobContext) -> None:
        job.add_shutdown_callback(self._job_ended)
        if job.is_fake_job():  # the console has no room, and only pretends to transfer
            return
        self._presence = Presence(job.room, self._watch)
        transfer = job.transfer_sip_participant

        def transferring(*args: Any, **kwargs: Any) -> Any:
            done = transfer(*args, **kwargs)
            done.add_done_callback(self._watch.guard(self._transferred))
            return done

        job.transfer_sip_participant = transferring  # type: ignore[method-assign]

    def _transferred(self, done: asyncio.Future[Any]) -> None:
        if done.cancelled() or done.exception():
            self._call.expect("transfer")
        else:
            self._call.transferred()

    async def _job_ended(self) -> None:
        """The job's process may exit after this, so it waits for the receipt."""
        with self._watch.guard:
            this = asyncio.current_task()
            assert this
            if others := {task for task in asyncio.all_tasks() if task.get_name() == this.get_name()} - {this}:
                await asyncio.wait(others, timeout=_CALLBACK_SECONDS)
            self._closed(None)
        self._watch.close()
        if self._call.closing:
            await self._call.closed()
