"""What a run leaves behind: the record of each step, and the run folder that holds them."""
