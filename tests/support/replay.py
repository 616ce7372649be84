"""Plays the user's, the model's and the tools' parts of a transcript through a kernel."""

from collections import deque
from itertools import islice

from foldline.kernel import Tool, ToolError
from foldline.runtime import AssistantMessage, ToolResult, ToolSpec, UserMessage
from foldline.runtime.log.normalize import mend_history


class Replay:
    def __init__(self, messages):
        self.left = deque(mend_history(messages))
        self.instructions = self.left.popleft().text if getattr(self.left[0], "kind", "") == "system" else ""
        self.results = []
        names = {call.name for m in self.left if isinstance(m, AssistantMessage) for call in m.calls}
        self.tools = [Tool(ToolSpec(name, "", '{"type":"object"}'), self.run, lambda _: {}) for name in sorted(names)]

    def reply(self):
        if not self.left or isinstance(self.left[0], UserMessage):
            return "(interrupted)"
        reply = self.left.popleft()
        results = list(islice((m for m in self.left if isinstance(m, ToolResult)), len(reply.calls)))
        for result in results:  # The user may have spoken between them.
            self.left.remove(result)
        self.results = results
        return AssistantMessage(reply.parts)

    async def run(self):
        result = self.results.pop(0)
        if result.is_error:
            raise ToolError(result.text)
        return list(result.parts)

    async def play(self, kernel, window):
        while self.left:
            prompt = self.left.popleft() if isinstance(self.left[0], UserMessage) else "Continue."
            if isinstance(prompt, UserMessage) and len(prompt.text) > window * 2:
                await kernel.import_messages("s", [prompt])  # No turn could hold it, so it joins the history.
                prompt = "Continue."
            assert (await kernel.process_turn("s", prompt)).status == "completed"
