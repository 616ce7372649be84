"""What a forked child does with the open files that it inherits.

A child that kept its parent's descriptors would keep the parent's locks alive, and one that closed them in the usual
way would release those locks. So each holder registers a function that lets go and disturbs nothing.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable

# Hold this while opening and registering a descriptor, or while closing one, so that no fork comes in between.
no_fork = threading.RLock()

# Each is called in a child, once, straight after the fork.
in_child: set[Callable[[], None]] = set()


def _after_fork() -> None:
    no_fork.release()
    while in_child:
        in_child.pop()()


os.register_at_fork(before=no_fork.acquire, after_in_parent=no_fork.release, after_in_child=_after_fork)
