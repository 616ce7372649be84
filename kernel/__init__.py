"""Sessions, their actors, and what they are made to work with."""
