"""Hosts are the processes that run the user's rewards, tools and environments. This starts, calls and replaces them."""
