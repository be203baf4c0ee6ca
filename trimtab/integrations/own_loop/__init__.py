"""The controller for a training loop that isn't ours. Users import it from `trimtab.control`."""
