import subprocess
import sys

import pytest


@pytest.mark.parametrize("runtime", ["pipecat", "livekit"])
def test_a_missing_extra_is_named(runtime):
    program = f"import sys; sys.modules[{runtime!r}] = None; import otel_callreceipt.integrations.{runtime}"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert f'ConfigError: This integration needs the "{runtime}" extra' in result.stderr
