"""Tells from a server's refusal what kind of error it is, and which limits it states."""
