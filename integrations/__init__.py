"""Adapters for other frameworks and protocols. Each module needs its own extra, and uses only public names."""
