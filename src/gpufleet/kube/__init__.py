"""The Kubernetes runtime: client, caches, work queues, election, and what every process serves."""
