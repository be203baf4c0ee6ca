"""Fits scenarios and latency curves to what was measured."""
