"""Turns observations into estimates. Each signal forgets old data, and knows its age and its number of readings."""
