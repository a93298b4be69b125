# Jaeger v2 with its traces on disk. There is no batch processor, so a span is stored before it is accepted.
receivers:
  otlp:
    protocols:
      http:
        endpoint: ${env:JAEGER_LISTEN_OTLP:-127.0.0.1:14318}

exporters:
  jaeger_storage_exporter:
    trace_storage: calls

extensions:
  jaeger_storage:
    backends:
      calls:
        badger:
          ephemeral: false
          directories:
            keys: ${env:JAEGER_DATA:-./jaeger-data}/keys
            values: ${env:JAEGER_DATA:-./jaeger-data}/values
          ttl:
            spans: 336h
  jaeger_query:
    enable_tracing: false # or Jaeger sends a trace of each query to localhost:4317
    storage:
      traces: calls
    http:
      endpoint: ${env:JAEGER_LISTEN_HTTP:-127.0.0.1:16686}
    grpc:
      endpoint: ${env:JAEGER_LISTEN_GRPC:-127.0.0.1:16685}

service:
  extensions: [jaeger_storage, jaeger_query]
  pipelines:
    traces:
      receivers: [otlp]
      exporters: [jaeger_storage_exporter]
  telemetry:
    metrics:
      level: none
