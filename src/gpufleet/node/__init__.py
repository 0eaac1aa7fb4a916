"""The process on every node: inventory, health, and the DRA driver for local GPUs."""
