"""The performance model, which predicts the goodput of any setting of the knobs. It works on arrays of settings."""
