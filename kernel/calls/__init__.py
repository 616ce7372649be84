"""The caller's side of each `RuntimeKernel` method: what it sends to an actor or to another process, and waits for."""
