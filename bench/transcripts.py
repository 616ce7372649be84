"""Turns real transcripts into a script that any runtime can play against the mock server, with its one tool."""

import json

from foldline.cli.transcripts import read_transcript
from foldline.runtime import AssistantMessage, ToolResult, UserMessage
from foldline.runtime.log.normalize import mend_history

STEPS = 80  # Of each transcript. A peer takes about a minute for 50 sessions of this length.
LONGEST_PROMPT = 20_000  # Characters. No turn could start with a request that fills the window.


def turns_in(messages, results):
    """Each turn's prompt and replies. A call's text starts with the place in `results` that its result is put at."""
    turns, places, steps = [], {}, 0
    for message in mend_history(messages):
        has_ended = not turns or (turns[-1]["replies"] and not turns[-1]["replies"][-1]["calls"])
        if isinstance(message, UserMessage) and message.kind == "request":
            turns.append({"prompt": message.text[:LONGEST_PROMPT], "replies": []})
        elif isinstance(message, AssistantMessage):
            if (steps := steps + 1) > STEPS:
                break
            turns += [{"prompt": "Continue.", "replies": []}] if has_ended else []
            places = {call.id: len(results) + place for place, call in enumerate(message.calls)}
            results += [""] * len(places)
            calls = [f"{places[call.id]} {call.name} {call.arguments}" for call in message.calls]
            turns[-1]["replies"].append({"text": message.text or ("" if calls else "Done."), "calls": calls})
        elif isinstance(message, ToolResult):
            results[places[message.call_id]] = message.text
    for turn in turns:
        if not turn["replies"] or turn["replies"][-1]["calls"]:
            turn["replies"].append({"text": "(interrupted)", "calls": []})
    return turns


def write_script(transcripts, path):
    results = []
    turns = [turns_in(read_transcript(transcript).messages, results) for transcript in transcripts]
    path.write_text(json.dumps({"transcripts": turns, "results": results}))
