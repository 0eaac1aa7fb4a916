"""A serving node: it offers its GPUs to the pool, and joins each client to a server that has only those leased."""
