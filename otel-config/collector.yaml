# Receives from gpuledger on this host, keeps everything in a file, and serves the metrics to
# Prometheus. It needs the OpenTelemetry Collector's contrib distribution, 0.165 or later:
#
#   otelcol-contrib --config collector.yaml
#
# There is no batch processor: the agent batches, and each of its requests becomes one line.

receivers:
  otlp:
    protocols:
      grpc:
        endpoint: ${env:OTLP_GRPC_ADDRESS:-localhost:4317}
      http:
        endpoint: ${env:OTLP_HTTP_ADDRESS:-localhost:4318}

exporters:
  file:
    path: ${env:OUTPUT_FILE:-gpuledger.jsonl}
    # Without this a restart would erase the usage records. The file grows without limit.
    append: true
  prometheus:
    endpoint: ${env:PROMETHEUS_ADDRESS:-localhost:8889}
    # Only the OpenMetrics format carries exemplars.
    enable_open_metrics: true
    # Only attributes that can't arrive late: a new label would make a second series of each total.
    # Join target_info for the names.
    resource_constant_labels:
      included: [container.id, systemd.unit]

service:
  telemetry:
    metrics:
      level: none
  pipelines:
    metrics:
      receivers: [otlp]
      exporters: [file, prometheus]
    traces:
      receivers: [otlp]
      exporters: [file]
    logs:
      receivers: [otlp]
      exporters: [file]
