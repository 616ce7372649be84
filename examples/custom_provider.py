"""A provider for Ollama's own API, which lets the client choose the window."""

import base64
import json

import httpx

from foldline import runtime as rt
from foldline.providers import classify_error

ROLES = {"user_message": "user", "assistant_message": "assistant", "tool_result": "tool"}


def to_wire(message: rt.Message) -> dict[str, object]:
    images = [base64.b64encode(part.data).decode() for part in message.parts if isinstance(part, rt.Media)]
    made = [part for part in message.parts if isinstance(part, rt.ToolCall)]
    calls = [{"function": {"name": call.name, "arguments": json.loads(call.arguments)}} for call in made]
    return {"role": ROLES[message.type], "content": message.text, "images": images, "tool_calls": calls}


class Ollama:
    def __init__(self, model: str, window: int, url: str = "http://127.0.0.1:11434/api/chat") -> None:
        self.name, self.model, self.vendor, self.window, self.url = f"ollama/{model}", model, "ollama", window, url

    async def limits(self) -> rt.Limits:
        return rt.Limits(self.window)

    async def generate(self, request: rt.Request, emit: rt.Emit) -> rt.AssistantMessage:
        specs = request.tools
        tools = [{"name": t.name, "description": t.description, "parameters": json.loads(t.schema)} for t in specs]
        body = {
            "model": self.model,
            "messages": [{"role": "system", "content": request.instructions}, *map(to_wire, request.messages)],
            "tools": [{"type": "function", "function": tool} for tool in tools],
            "options": {"num_ctx": self.window, "num_predict": request.max_output_tokens or -1},
            "truncate": False,  # Refuse a prompt that is too long, so that the kernel folds.
        }
        text, calls, rest = "", list[rt.ToolCall](), b""
        try:
            async with httpx.AsyncClient(timeout=300) as http, http.stream("POST", self.url, json=body) as reply:
                if reply.is_error:
                    raise classify_error(reply.status_code, (await reply.aread()).decode(), reply.headers)
                async for data in reply.aiter_bytes():  # aiter_lines would also split at Unicode's line breaks.
                    *lines, rest = (rest + data).split(b"\n")
                    for chunk in map(json.loads, lines):
                        if "error" in chunk:
                            raise classify_error(200, json.dumps(chunk))
                        emit(rt.TextDelta(chunk["message"]["content"]))
                        text += chunk["message"]["content"]
                        for call in (it["function"] for it in chunk["message"].get("tool_calls", ())):
                            calls.append(rt.ToolCall(f"call_{len(calls)}", call["name"], json.dumps(call["arguments"])))
                        if chunk["done"]:
                            usage = rt.Usage(chunk["prompt_eval_count"], chunk["eval_count"])
                            was_cut = chunk["done_reason"] == "length"
                            return rt.AssistantMessage((rt.Text(text), *calls), usage, "length" if was_cut else "stop")
        except httpx.TransportError as error:
            raise rt.ProviderError(f"{self.name}: {error!r}", "connection") from error
        raise rt.ProviderError(f"{self.name}: the stream was cut.", "connection")
