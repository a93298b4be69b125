#!/usr/bin/env bash
# Builds Jaeger v2 and a Collector from their Go modules into the folder given, unless they are there.
set -euo pipefail
manifest=$(cd "$(dirname "$0")" && pwd)/otelcol-builder.yaml
mkdir -p "$1"
bin=$(cd "$1" && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
export CGO_ENABLED=0 GOFLAGS=-mod=mod

if [ ! -x "$bin/otelcol" ] || ! cmp -s "$manifest" "$bin/otelcol-builder.yaml"; then
  cd "$work"
  go run go.opentelemetry.io/collector/cmd/builder@v0.165.0 --config "$manifest"
  mv otelcol-build/otelcol "$bin/otelcol"
  cp "$manifest" "$bin/"
fi

if [ ! -x "$bin/jaeger" ]; then
  mkdir "$work/jaeger" && cd "$work/jaeger"
  go mod init jaeger-build
  go get -tool github.com/jaegertracing/jaeger/cmd/jaeger@v1.75.0
  go build -o "$bin/jaeger" github.com/jaegertracing/jaeger/cmd/jaeger
fi
