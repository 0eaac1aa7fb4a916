"""The agent: takes functions and tasks from a hub's queues, runs them in this cluster and reports back."""
