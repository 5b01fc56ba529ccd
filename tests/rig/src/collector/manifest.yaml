# The collector that the tests run: only the components that otel-config/collector.yaml names.
dist:
  name: otelcol
  description: OpenTelemetry Collector for gpuledger's tests
  version: 0.165.0
  output_path: ./dist

receivers:
  - gomod: go.opentelemetry.io/collector/receiver/otlpreceiver v0.165.0

exporters:
  - gomod: github.com/open-telemetry/opentelemetry-collector-contrib/exporter/fileexporter v0.165.0
  - gomod: github.com/open-telemetry/opentelemetry-collector-contrib/exporter/prometheusexporter v0.165.0
