# For a fleet: tool endpoints, agents and `callreceipt serve` all export here. Everything goes on to the backend,
# and what processes recorded of a call also goes to the server, which answers with the call's receipt.
# Needs CALLRECEIPT_TOKEN. Run any number of these: none holds state about a call.
receivers:
  otlp:
    protocols:
      grpc:
        endpoint: ${env:COLLECTOR_GRPC:-127.0.0.1:4317}
      http:
        endpoint: ${env:COLLECTOR_HTTP:-127.0.0.1:4318}

# There is no batch processor: it would accept spans that are only in memory.
processors:
  memory_limiter:
    check_interval: 1s
    limit_mib: 1024
  # A filter drops what matches. This one drops the server's own spans, and any that are not about a call.
  filter/only_evidence:
    error_mode: propagate
    trace_conditions:
      - not IsMatch(span.attributes["callreceipt.source"], "^(join|live)-")

extensions:
  file_storage:
    directory: ${env:COLLECTOR_DATA:-./collector-data}
    create_directory: true
    fsync: true

exporters:
  otlp_http/server:
    endpoint: ${env:CALLRECEIPT_SERVER:-http://127.0.0.1:4380}
    headers:
      authorization: Bearer ${env:CALLRECEIPT_TOKEN}
    sending_queue: &on_disk
      storage: file_storage
      queue_size: 100000
    retry_on_failure: &for_ever
      initial_interval: 1s
      max_interval: 10s
      max_elapsed_time: 0
  otlp_http/backend:
    endpoint: ${env:BACKEND_OTLP_HTTP:-http://127.0.0.1:14318}
    sending_queue: *on_disk
    retry_on_failure: *for_ever

service:
  extensions: [file_storage]
  pipelines:
    traces/evidence: # never add a sampler here
      receivers: [otlp]
      processors: [memory_limiter, filter/only_evidence]
      exporters: [otlp_http/server]
    traces/backend:
      receivers: [otlp]
      processors: [memory_limiter]
      exporters: [otlp_http/backend]
