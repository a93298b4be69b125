"""Turns one pipeline's frames into evidence, as they are pushed."""

from collections import deque
from collections.abc import Callable, Iterator
from time import monotonic
from typing import Any

from pipecat.frames import frames as f
from pipecat.processors.audio.vad_processor import VADProcessor
from pipecat.processors.frame_processor import FrameDirection, FrameProcessor
from pipecat.services.llm_service import LLMService
from pipecat.transports.base_input import BaseInputTransport
from pipecat.transports.base_output import BaseOutputTransport

from ...core.events import CallStatus
from ..audio import AgentAudio
from ..watch import Watch, from_wall_clock
from .tools import Refusals, handler_of

Handler = Callable[[Any, Any], None]  # given the processor and its frame
_SPEECH = (f.TTSAudioRawFrame, f.SpeechOutputAudioRawFrame)
_PACED_SECONDS = 0.2  # a transport that writes in real time is never further ahead than this


def processors_in(pipeline: FrameProcessor) -> Iterator[FrameProcessor]:
    yield pipeline
    for inner in pipeline.processors:
        yield from processors_in(inner)


def is_a(value: object, *names: str) -> bool:
    """`isinstance` for classes whose modules need further packages."""
    return any(kind.__name__ in names for kind in type(value).__mro__)


class Handlers(dict[type, Handler | None]):
    """By a frame's type or its nearest base, which is searched for only once."""

    def __init__(self, given: dict[type, Handler]) -> None:
        self._given = given

    def __missing__(self, kind: type) -> Handler | None:
        found = self[kind] = next((self._given[base] for base in kind.__mro__ if base in self._given), None)
        return found


class Frames:
    def __init__(self, watch: Watch) -> None:
        self._watch, self._call = watch, watch.call
        self._refusals = Refusals()
        self._cancelled: set[str] = set()
        self._has_vad = self._mixed = self._muted = self._broken = False
        self._entered: deque[tuple[int, float]] = deque(maxlen=500)  # the caller's latest frames: id and seconds
        self._passed = -1  # the id of the latest that has been through the pipeline
        self._destination: str | None = None  # of the latest speech
        self._cleared_before = 0  # a frame id: the chunk that was being written when the line was cleared is older
        self.on_input: dict[type, Handler] = {
            f.InputAudioRawFrame: self._caller_audio,
            f.ClientConnectedFrame: lambda *_: watch.connect(),
            f.VADUserStartedSpeakingFrame: self._speech_started,
            f.VADUserStoppedSpeakingFrame: self._speech_stopped,
            f.ErrorFrame: self._error,
            f.CancelFrame: lambda *_: watch.leave(),
            f.EndFrame: self._ending,
        }
        self.on_turns: dict[type, Handler] = {
            f.UserStartedSpeakingFrame: lambda *_: watch.words(),
            f.UserMuteStartedFrame: self._mute,
            f.UserMuteStoppedFrame: self._mute,
            f.InterruptionFrame: self._interruption,
            f.BotStartedSpeakingFrame: self._replying,
        }
        self.on_output: dict[type, Handler] = self.on_turns | {
            f.InputAudioRawFrame: self._audio_passed,
            f.OutputAudioRawFrame: self._agent_audio,
            f.DataFrame: self._transfer,
        }
        self.on_model: dict[type, Handler] = {
            f.FunctionCallInProgressFrame: self._tool_started,
            f.FunctionCallResultFrame: self._tool_returned,
            f.FunctionCallCancelFrame: self._tool_cancelled,
        }

    @property
    def status(self) -> CallStatus | None:
        return "failed" if self._broken else None

    def follow(self, processors: list[FrameProcessor]) -> bool:
        """Listen to the transport and the models. False unless there is one input and one output to listen to."""
        inputs = [each for each in processors if isinstance(each, BaseInputTransport)]
        outputs = [each for each in processors if isinstance(each, BaseOutputTransport)]
        self._has_vad = not inputs or any(
            isinstance(each, VADProcessor) or getattr(each, "_vad_controller", None) for each in processors
        )
        self._watch.start(own_detector=not self._has_vad)
        for llm in processors:
            if isinstance(llm, LLMService):
                self._listen(llm, self.on_model)
                llm.add_event_handler("on_error", self._watch.guard(self._refusals.note))
        if len(inputs) != 1 or len(outputs) != 1:
            return False
        self._listen(inputs[0], self.on_input)
        self._listen(outputs[0], self.on_output)
        if getattr(getattr(outputs[0], "_params", None), "audio_out_mixer", None):
            self._mixed, self._watch.agent = True, AgentAudio(self._call, "runtime")  # the background is always loud
        return True

    def _listen(self, processor: FrameProcessor, handlers: dict[type, Handler]) -> None:
        """Wraps `push_frame`, because Pipecat's event for it costs more than the handlers do."""
        push, by_type, watch = processor.push_frame, Handlers(handlers), self._watch

        def push_frame(frame: f.Frame, direction: FrameDirection = FrameDirection.DOWNSTREAM) -> Any:
            if watch.over:
                if processor.push_frame is push_frame:  # the processor lives on in another call
                    processor.push_frame = push  # type: ignore[method-assign]
            elif handler := by_type[type(frame)]:
                try:
                    handler(processor, frame)
                except Exception:
                    with watch.guard:  # entered only now, since every audio frame comes this way
                        raise
            return push(frame, direction)

        processor.push_frame = push_frame  # type: ignore[method-assign]

    def _caller_audio(self, transport: FrameProcessor, frame: f.InputAudioRawFrame) -> None:
        if not self._watch.connected:  # not every transport announces its client
            self._watch.connect()
        self._entered.append((frame.id, frame.num_frames / frame.sample_rate))
        self._watch.hear(frame.audio, frame.sample_rate, frame.num_channels)

    def _audio_passed(self, transport: FrameProcessor, frame: f.InputAudioRawFrame) -> None:
        self._passed = frame.id

    def _behind(self, delay: float) -> float | None:
        """A detector stamps its frames by the clock, though on a busy server it works on audio from seconds ago."""
        self._watch.catch_up()
        for frame_id, seconds in reversed(self._entered):
            if frame_id == self._passed:
                return delay
            delay += seconds
        return None

    def _speech_started(self, source: FrameProcessor, frame: f.VADUserStartedSpeakingFrame) -> None:
        if self._has_vad:
            behind = self._behind(frame.start_secs)
            self._watch.caller.started(from_wall_clock(frame.timestamp) - frame.start_secs, behind=behind)

    def _speech_stopped(self, source: FrameProcessor, frame: f.VADUserStoppedSpeakingFrame) -> None:
        if self._has_vad:
            behind = self._behind(frame.stop_secs)
            self._watch.caller.stopped(from_wall_clock(frame.timestamp) - frame.stop_secs, behind=behind)

    def _mute(self, source: FrameProcessor, frame: f.Frame) -> None:
        self._muted = isinstance(frame, f.UserMuteStartedFrame)
        if self._muted and self._has_vad:
            self._watch.catch_up()
            self._watch.caller.stopped(monotonic())  # the detector's own stop will be dropped

    def _ending(self, transport: FrameProcessor, frame: f.EndFrame) -> None:
        """The input stops at once, and what is queued, such as a goodbye, plays on."""
        self._watch.listen(False)

    def _agent_audio(self, transport: FrameProcessor, frame: f.OutputAudioRawFrame) -> None:
        """A chunk is pushed on once it is written, which for a paced transport is when it starts to play."""
        if isinstance(frame, _SPEECH):
            self._destination = frame.transport_destination
        elif self._mixed or frame.transport_destination != self._destination:
            return
        cleared, self._cleared_before = frame.interruptible and frame.id < self._cleared_before, 0
        if not cleared:
            interruptible = frame.interruptible and self._watch.listening and not self._muted
            self._watch.play(frame.audio, frame.sample_rate, frame.num_channels, interruptible)

    def _interruption(self, transport: FrameProcessor, frame: f.InterruptionFrame) -> None:
        self._watch.catch_up()
        agent, now = self._watch.agent, monotonic()
        self._watch.caller.interrupted(now)
        # What another kind of transport has taken ahead of time is not known to be cleared, so it counts as heard.
        if agent.busy_until - now <= _PACED_SECONDS or is_a(transport, "LiveKitOutputTransport"):
            agent.cut(now)
            self._cleared_before = frame.id

    def _transfer(self, transport: FrameProcessor, frame: f.DataFrame) -> None:
        if is_a(frame, "DailySIPTransferFrame", "DailySIPReferFrame"):  # an attempt: nothing says that it arrived
            self._call.expect("transfer")

    def _error(self, transport: FrameProcessor, frame: f.ErrorFrame) -> None:
        if frame.fatal or (frame.processor and not frame.processor.is_usable):
            self._broken = True

    def _replying(self, transport: FrameProcessor, frame: f.Frame) -> None:
        self._watch.replying()
        self._broken = False  # another service has taken over

    def _tool_started(self, llm: FrameProcessor, frame: f.FunctionCallInProgressFrame) -> None:
        self._watch.enter()  # this is the tool's own task, wherever the pipeline was built
        if frame.tool_call_id not in self._cancelled:  # a cancellation can overtake this frame
            self._watch.tool_started(frame.tool_call_id, frame.function_name, handler_of(llm, frame.function_name))

    def _tool_returned(self, llm: FrameProcessor, frame: f.FunctionCallResultFrame) -> None:
        self._refusals.explain(frame)
        if frame.properties is None or frame.properties.is_final:
            self._watch.tool_ended(frame.tool_call_id, "error" if frame.error else "ok")

    def _tool_cancelled(self, llm: FrameProcessor, frame: f.FunctionCallCancelFrame) -> None:
        self._cancelled.add(frame.tool_call_id)
        self._watch.tool_ended(frame.tool_call_id, "timeout" if frame.run_llm else "cancelled")
