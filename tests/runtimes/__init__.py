import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Pipecat loads onnxruntime, which otherwise reports to its vendor
