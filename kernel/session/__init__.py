"""A session's actor, the messages that it takes, and the registry of live actors."""
