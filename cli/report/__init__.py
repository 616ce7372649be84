"""A session as one self-contained HTML page."""

from .history import History, Shrink, Step, trace
from .page import Subject, write_report
from .paged_log import PagedLog

__all__ = ["History", "PagedLog", "Shrink", "Step", "Subject", "trace", "write_report"]
