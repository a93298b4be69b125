"""`ReceiptObserver`: a pipeline's call, from its start to its end."""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from pipecat.frames import frames as f
from pipecat.observers.base_observer import BaseObserver, FramePushed
from pipecat.pipeline.worker import PipelineWorker
from pipecat.processors.frame_processor import FrameDirection, FrameProcessor
from pipecat.transports.base_input import BaseInputTransport
from pipecat.utils.base_object import BaseObject

from ...core.events import AnsweredBy, CallStatus
from ...core.policy import Policy
from ...runtime import Path
from ...tracing.call import Call
from ..audio import AUDIO_GATES
from ..watch import Watch
from .frames import Frames, Handlers, is_a, processors_in
from .tools import CALLBACKS


class ReceiptObserver(BaseObserver):
    """Give one to each call's worker: `PipelineWorker(pipeline, observers=[ReceiptObserver(call_id)])`.

    It starts the call, makes it current here and in the pipeline's tools, and closes it when the pipeline ends. If
    the application has this call open already, that one is used, and stays the application's to close.
    The other arguments are those of `call()`.
    """

    call: Call

    def __init__(
        self,
        call_id: str,
        *,
        workflow: str | None = None,
        policy: Policy | Path | None = None,
        tags: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(observe_every_push=False)
        self._watch = watch = Watch(call_id, CALLBACKS, workflow, policy, tags)
        self.call = watch.call
        self._frames = frames = Frames(watch)
        self._worker: PipelineWorker | None = None  # set if its transport is heard directly
        self._running = self._stepping_aside = self._speaking = False
        self._dial_out: CallStatus | None = None  # how the call ends unless someone answers
        self._without_transport = Handlers(
            frames.on_input
            | frames.on_turns
            | dict.fromkeys((f.BotStartedSpeakingFrame, f.BotStoppedSpeakingFrame), self._bot_state)
        )

    async def on_push_frame(self, data: FramePushed) -> None:
        with self._watch.guard:
            frame = data.frame
            if not self._watch.started:
                self._start(data)
            if self._worker:
                if isinstance(frame, f.ClientConnectedFrame):  # it can be pushed before this task first runs
                    self._watch.connect()
            elif (handler := self._without_transport[type(frame)]) and (
                data.direction is FrameDirection.DOWNSTREAM or isinstance(frame, f.ErrorFrame)
            ):
                handler(data.source, frame)

    async def on_pipeline_started(self) -> None:
        """Steps aside: Pipecat wakes an observer for each frame at each processor, which costs more than our work."""
        self._running = True
        if self._worker:
            for _ in range(10):  # a worker that is cancelled while it starts tells only its observers
                await asyncio.sleep(0.02)
            if not self._watch.over:  # or else the worker is going through its observers
                self._stepping_aside = True
                with self._watch.guard:
                    await self._worker.remove_observer(self)

    async def cleanup(self) -> None:
        if not self._stepping_aside:
            self._end(None if self._running else "failed")

    def _start(self, data: FramePushed) -> None:
        if not isinstance(data.frame, f.StartFrame):  # added to a running pipeline
            self._running = True
            self.call.missing(*AUDIO_GATES)
        worker = None
        with suppress(Exception):  # a processor that was never set up has none
            worker = data.source.pipeline_worker
        processors = list(processors_in(worker.pipeline)) if worker else []
        if self._frames.follow(processors):
            self._worker = worker
        if worker:
            self._on(worker, "on_pipeline_finished", self._finished)
        for each in processors:
            self._follow_events(each)

    def _follow_events(self, processor: FrameProcessor) -> None:
        if is_a(processor, "VoicemailDetector"):
            self._on(processor, "on_voicemail_detected", lambda *_: self._answered("voicemail"))
            self._on(processor, "on_conversation_detected", lambda *_: self._answered("human"))
        if isinstance(processor, BaseInputTransport) and (transport := getattr(processor, "_transport", None)):
            self._on(transport, "on_client_disconnected", lambda *_: self._watch.leave())
            self._on(transport, "on_dialout_connected", lambda *_: self._dialled("no-answer"))
            self._on(transport, "on_dialout_error", lambda *_: self._dialled("failed"))
            self._on(transport, "on_dialout_answered", lambda *_: self._dialled(None))

    def _on(self, source: BaseObject, event: str, handler: Callable[..., Any]) -> None:
        if event in source._event_handlers:
            source.add_event_handler(event, self._watch.guard(handler))

    def _answered(self, by: AnsweredBy) -> None:
        if not self._watch.over:
            self.call.record("call.answered", answered_by=by)

    def _dialled(self, ending: CallStatus | None) -> None:
        if ending is None:
            self._dial_out = None
            self._watch.connect()
        elif self._dial_out or not self._watch.caller.spoke:  # else it is another leg, such as a transfer's
            self._dial_out = ending

    def _bot_state(self, source: FrameProcessor | None, frame: f.Frame | None) -> None:
        speaking = isinstance(frame, f.BotStartedSpeakingFrame)
        if speaking:
            self._watch.replying()
        if speaking != self._speaking:
            self._speaking = speaking
            self.call.record("assistant.audio.started" if speaking else "assistant.audio.stopped")

    def _finished(self, worker: PipelineWorker, frame: f.Frame) -> None:
        if isinstance(frame, f.StopFrame) and self._watch.borrowed:  # the line stays open for another pipeline
            self._watch.flush()
        else:
            self._end(None)

    def _end(self, status: CallStatus | None) -> None:
        with self._watch.guard:
            self._bot_state(None, None)
            self._watch.end(self._dial_out or self._frames.status or status)
        self._watch.close()
