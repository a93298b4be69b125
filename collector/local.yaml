# Sends spans to Jaeger through queues on disk.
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
  # A filter drops what matches. The receipts' path carries all that a release decision must see:
  # receipts, the mark of each call's start, evidence that other processes added, and quality scores.
  filter/only_receipts:
    error_mode: propagate
    trace_conditions:
      - >-
        not (span.name == "call_receipt" or span.name == "call.started" or span.name == "call_quality"
        or IsMatch(span.attributes["callreceipt.source"], "^join-"))
  filter/only_details:
    error_mode: propagate
    trace_conditions:
      - >-
        span.name == "call_receipt" or span.name == "call.started" or span.name == "call_quality"
        or IsMatch(span.attributes["callreceipt.source"], "^join-")

extensions:
  file_storage:
    directory: ${env:COLLECTOR_DATA:-./collector-data}
    create_directory: true
    fsync: true

exporters:
  otlp_http/receipts: &jaeger
    endpoint: ${env:JAEGER_OTLP:-http://127.0.0.1:14318}
    sending_queue:
      storage: file_storage
      queue_size: 100000
    retry_on_failure:
      initial_interval: 1s
      max_interval: 10s
      max_elapsed_time: 0 # never give up
  otlp_http/details: *jaeger # a queue of its own, so that details never crowd out receipts

service:
  extensions: [file_storage]
  pipelines:
    traces/receipts: # never add a sampler here
      receivers: [otlp]
      processors: [memory_limiter, filter/only_receipts]
      exporters: [otlp_http/receipts]
    traces/details: # a sampler may follow the filter
      receivers: [otlp]
      processors: [memory_limiter, filter/only_details]
      exporters: [otlp_http/details]
