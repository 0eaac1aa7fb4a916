"""The DRA driver that gives pods GPUs from their zone's pool. It runs on any node, with GPUs or without."""
