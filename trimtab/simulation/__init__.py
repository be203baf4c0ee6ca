"""Simulated runs: the real coordinator and controller drive workers that only model how long work takes."""
