"""What users write to set up a run: jobs, policies and profiles, their schemas, and how they are read."""
