from tests.audio.conftest import clock

__all__ = ["clock"]
