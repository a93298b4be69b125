# A Collector on ports 4317 and 4318, and Jaeger at http://localhost:16686. Only this machine can reach them.
name: callreceipt

services:
  collector:
    image: otel/opentelemetry-collector-contrib:0.165.0
    command: [--config, /etc/callreceipt/local.yaml]
    user: "0:0" # a new volume belongs to root
    environment:
      COLLECTOR_GRPC: 0.0.0.0:4317
      COLLECTOR_HTTP: 0.0.0.0:4318
      COLLECTOR_DATA: /data
      JAEGER_OTLP: http://jaeger:14318
    ports: ["127.0.0.1:4317:4317", "127.0.0.1:4318:4318"]
    volumes: ["./local.yaml:/etc/callreceipt/local.yaml:ro", "queue:/data"]
    restart: unless-stopped

  jaeger:
    image: jaegertracing/jaeger:2.20.0
    command: [--config, /etc/callreceipt/jaeger.yaml]
    user: "0:0"
    environment:
      JAEGER_LISTEN_OTLP: 0.0.0.0:14318
      JAEGER_LISTEN_HTTP: 0.0.0.0:16686
      JAEGER_DATA: /data
    ports: ["127.0.0.1:16686:16686"]
    volumes: ["./jaeger.yaml:/etc/callreceipt/jaeger.yaml:ro", "traces:/data"]
    restart: unless-stopped

volumes:
  queue:
  traces:
