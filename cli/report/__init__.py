"""A session as one self-contained HTML page."""

from .history import History, Shrink, Step, trace
from .page import render_report

__all__ = ["History", "Shrink", "Step", "render_report", "trace"]
