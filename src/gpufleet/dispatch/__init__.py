"""Functions and tasks from a hub: the cluster agent and the protocol that it speaks."""
