"""Reads, writes, audits and searches a session's stored log."""
