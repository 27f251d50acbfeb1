"""Logs and OpenTelemetry traces. The Prometheus metrics are in `frontend/telemetry/`."""
