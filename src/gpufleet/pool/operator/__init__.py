"""The operator's part of the pool: publishing it, reaping leases, and guests' Secrets."""
