"""Speech and playback edges from samples, for every integration and for recordings. Needs the `audio` extra."""

from importlib.util import find_spec

from ...core.errors import needs_extra

with needs_extra("audio", "Timing from audio"):
    for _name in ("numpy", "onnxruntime", "soundfile", "soxr"):  # not imported yet: some load slowly
        if find_spec(_name) is None:
            raise ModuleNotFoundError(name=_name)

from .detector import Edge, SpeechDetector
from .live import AUDIO_GATES, DEAF_SECONDS, AgentAudio, CallerAudio, audible
from .samples import from_alaw, from_mulaw
from .silero import load_model

__all__ = [
    "AUDIO_GATES",
    "DEAF_SECONDS",
    "AgentAudio",
    "CallerAudio",
    "Edge",
    "SpeechDetector",
    "audible",
    "from_alaw",
    "from_mulaw",
    "load_model",
]
