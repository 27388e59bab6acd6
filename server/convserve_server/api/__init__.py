"""The two ports. Each protocol is an adapter over the service."""
