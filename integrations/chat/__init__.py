"""What the chat protocols share. `ag_ui.py` and `vercel_ai.py` only translate to and from the types here.

    HTTP request ──► protocol ──► command ──► messages.py, answers.py ──► kernel
    HTTP response ◄── protocol ◄── changes ◄── transcript.py ◄── reading.py ◄── kernel

`app.py` has the routes, `access.py` the application's say in them, and `asgi.py` the HTTP itself.
"""

from .access import Access, Action, Authorize, ChatRequest

__all__ = ["Access", "Action", "Authorize", "ChatRequest"]
