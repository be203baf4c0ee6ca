"""Reads and diagnoses the Prometheus metrics of vLLM's engines."""
