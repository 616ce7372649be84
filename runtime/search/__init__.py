"""Turns text into search terms, and ranks what is found."""
