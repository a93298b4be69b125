"""Speech and playback edges from samples, for every integration and for recordings. Needs the `audio` extra."""

from importlib.util import find_spec

from ...core.errors import ConfigError

if not all(map(find_spec, ("numpy", "onnxruntime", "soundfile", "soxr"))):
    raise ConfigError('Timing from audio needs the "audio" extra: pip install ".[audio]"')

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
