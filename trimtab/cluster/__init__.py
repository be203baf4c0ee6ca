"""The driver's handles on Ray: the cluster, its slots, and the clients that call their workers."""
