"""All that uses Ray: the cluster, the actors on its slots, and the clients through which the driver calls them."""
