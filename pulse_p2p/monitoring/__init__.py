"""The monitor's page, and Prometheus metrics."""
