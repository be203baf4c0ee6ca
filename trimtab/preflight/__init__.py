"""Checks a job and fits it to the hardware, before any GPU is taken."""
