"""The controller: it turns an observation and a state into a decision and a new state. No clock, I/O or torch."""
