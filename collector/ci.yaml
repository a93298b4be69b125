# Writes every span to a file that `callreceipt gate` reads. Nothing is sampled.
receivers:
  otlp:
    protocols:
      grpc:
        endpoint: ${env:COLLECTOR_GRPC:-127.0.0.1:4317}
      http:
        endpoint: ${env:COLLECTOR_HTTP:-127.0.0.1:4318}

exporters:
  file:
    path: ${env:COLLECTOR_FILE:-./calls.jsonl}
    create_directory: true
    append: true # or a restart would empty the file
    flush_interval: 100ms

service:
  pipelines:
    traces:
      receivers: [otlp]
      exporters: [file]
  telemetry:
    metrics:
      level: none # or it takes port 8888, and a second Collector on the runner cannot start
