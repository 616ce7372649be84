"""A Responses server that keeps OpenAI's rules for stateless use, with encrypted reasoning and `/compact`."""

import json

from foldline.providers import OpenAIResponses
from foldline.runtime import Text, Thinking, ToolCall

from .fake_rules import check_openai_settings, check_schema
from .fake_server import FakeServer, Response, pieces, require, weigh


class FakeResponses(FakeServer):
    """`compactions` holds the body of each request to `/compact`."""

    path = "/v1/responses"
    provider_class = OpenAIResponses

    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        self.compactions = []
        self._follower = {}  # The item that came after each reasoning item.
        self._labels = {}  # What each text or call must say of itself when it comes back, by its text or its id.

    def post(self, path, headers, body):
        if path != "/v1/responses/compact":
            return super().post(path, headers, body)
        unknown = body.keys() - {"model", "input", "instructions", "tools", "reasoning", "prompt_cache_key"}
        require(not unknown, f"Unknown parameters: {unknown}.")
        prompt = self._check_input(body)
        self.compactions.append(body)
        kept = self._item(Text("Noted."), before_calls=False)[0]
        output = [kept, self._sealed({"type": "compaction", "id": f"cmp_{next(self.serial)}"})]
        envelope = {"id": "resp_1", "object": "response.compaction", "created_at": 1}
        return Response(200, {**envelope, "output": output, "usage": _usage(prompt, 40)})

    def check(self, body, headers):
        require(body.get("store") is False, "This fake keeps nothing, so store must be false.")
        require(body.get("max_output_tokens", 16) >= 16, "Invalid 'max_output_tokens': integer below minimum value.")
        require(not body.keys() & {"seed", "stop", "presence_penalty", "frequency_penalty"}, "Unknown parameter.")
        check_openai_settings(body, body.get("reasoning", {}).get("effort"))
        if form := body.get("text", {}).get("format"):
            check_schema(form["schema"], form.get("strict"))
        return self._check_input(body)

    def _check_input(self, body):
        require(None not in body.values(), "A top-level field is null.")
        require(all("strict" in tool for tool in body.get("tools", ()) if tool["type"] == "function"), "Set 'strict'.")
        for tool in body.get("tools", ()):
            if tool["type"] == "function":
                check_schema(tool["parameters"], tool["strict"])
        items, unanswered, seen = body["input"], set(), set()
        ids = [item.get("id") for item in items]
        leaders = {follower: leader for leader, follower in self._follower.items()}
        for at, item in enumerate(items):
            kind, item_id = item.get("type", "message"), ids[at]
            if kind == "function_call" or item.get("role") == "assistant":
                labels = self._labels.get(_identity(item), {})
                require(labels.items() <= item.items(), f"An item was sent back without its {', '.join(labels)}.")
            if kind in ("reasoning", "compaction"):
                genuine = item == self._sealed(item)
                require(genuine, f"The encrypted content for item {item_id} could not be verified.")
            if kind == "reasoning":
                require(
                    ids[at + 1 : at + 2] == [self._follower.get(item_id, "")],
                    f"Item '{item_id}' of type 'reasoning' was provided without its required following item.",
                )
            if item_id in leaders:
                require(
                    at and ids[at - 1] == leaders[item_id],
                    f"Item '{item_id}' of type '{kind}' was provided without its required 'reasoning' item.",
                )
            if kind == "function_call":
                require(item["call_id"] not in seen, f"Duplicate call id {item['call_id']}.")
                seen.add(item["call_id"])
                unanswered.add(item["call_id"])
            elif kind == "function_call_output":
                require(item["call_id"] in unanswered, f"No tool call found for the output of {item['call_id']}.")
                unanswered.remove(item["call_id"])
        require(not unanswered, f"No tool output found for function calls {sorted(unanswered)}.")
        prompt = 3 * len(items) + weigh([items, body.get("tools"), body.get("instructions")])
        prompt += 40 * sum(item.get("type") == "compaction" for item in items)
        require(
            prompt <= self.window, "Your input exceeds the context window of this model.", "context_length_exceeded"
        )
        return prompt

    def _sealed(self, item):
        return {**item, "encrypted_content": f"gAAAA/{self.account}/{item.get('id')}=="}

    def events(self, body, message, prompt, output):
        for number, event in enumerate(self._events(body, message, prompt, output)):
            yield {**event, "sequence_number": number}

    def _events(self, body, message, prompt, output):
        response = {"id": "resp_1", "object": "response", "created_at": 1, "model": self.model, "output": []}
        response.update(parallel_tool_calls=True, tool_choice="auto", tools=[], error=None)
        yield {"type": "response.created", "response": {**response, "status": "in_progress"}}
        items = []
        for index, part in enumerate(message.parts):
            item, delta, text = self._item(part, bool(message.calls))
            if items and items[-1]["type"] == "reasoning":
                self._follower[items[-1]["id"]] = item["id"]
            if labels := getattr(part, "labels", ""):
                item |= self._labels.setdefault(_identity(item), json.loads(labels))
            items.append(item)
            begun = {**item, "encrypted_content": "gAA"} if isinstance(part, Thinking) else item
            begun = {**begun, "arguments": ""} if isinstance(part, ToolCall) else begun
            yield {"type": "response.output_item.added", "output_index": index, "item": begun}
            for piece in pieces(text):
                yield {**delta, "item_id": item["id"], "output_index": index, "delta": piece}
            yield {"type": "response.output_item.done", "output_index": index, "item": item}
        reason = {"length": "max_output_tokens", "refusal": "content_filter"}.get(message.finish)
        status = "incomplete" if reason else "completed"
        response.update(status=status, output=items, usage=_usage(prompt, output))
        yield {
            "type": f"response.{status}",
            "response": {**response, "incomplete_details": reason and {"reason": reason}},
        }

    def _item(self, part, before_calls):
        serial = next(self.serial)
        match part:
            case Thinking(text=text):
                item = {"type": "reasoning", "id": f"rs_{serial}", "summary": [{"type": "summary_text", "text": text}]}
                return self._sealed(item), {"type": "response.reasoning_summary_text.delta", "summary_index": 0}, text
            case Text(text=text):
                item = {"type": "message", "id": f"msg_{serial}", "role": "assistant", "status": "completed"}
                item["content"] = [{"type": "output_text", "text": text, "annotations": []}]
                item["phase"] = "commentary" if before_calls else None
                return item, {"type": "response.output_text.delta", "content_index": 0, "logprobs": []}, text
            case ToolCall(arguments=text):
                item = {"type": "function_call", "id": f"fc_{serial}", "call_id": part.id, "name": part.name}
                return {**item, "arguments": text}, {"type": "response.function_call_arguments.delta"}, text
        return json.loads(part.data), {}, ""


def _identity(item):
    content = item.get("call_id") or item["content"]
    return content if isinstance(content, str) else content[0]["text"]


def _usage(prompt, output):
    usage = {"input_tokens": prompt, "output_tokens": output, "total_tokens": prompt + output}
    details = {"cached_tokens": 0, "cache_write_tokens": 0}
    return {**usage, "input_tokens_details": details, "output_tokens_details": {"reasoning_tokens": 0}}
