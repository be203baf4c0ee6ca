"""Shows a run while it goes: on the terminal, and in Prometheus, TensorBoard and Weights & Biases."""
