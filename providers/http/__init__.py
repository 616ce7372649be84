"""HTTP for every provider: connections, event streams, retries, and request bodies that are encoded once."""
