"""When to fold, what to fold, and what to do when a provider refuses a request."""
