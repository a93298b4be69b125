import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    ("package", "module", "extra"),
    [
        ("pipecat", "pipecat", "pipecat"),
        ("livekit", "livekit", "livekit"),
        ("agents", "openai_agents", "openai"),
        ("soxr", "twilio_media", "audio"),
    ],
)
def test_a_missing_extra_is_named(package, module, extra):
    program = f"import sys; sys.modules[{package!r}] = None; import otel_callreceipt.integrations.{module}"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "ConfigError: " in result.stderr and f'needs the "{extra}" extra' in result.stderr
