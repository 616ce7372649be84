"""The engine for a loop that is not Foldline's. `session.py` has the public class."""
