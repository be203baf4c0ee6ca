"""Implements `trimtab import`, which writes a job from verl's or TRL's settings."""
