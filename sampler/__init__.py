"""Generates rollouts through one engine interface, which a vLLM engine and a torch engine implement."""
