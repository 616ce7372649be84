"""The promises that every request must keep, checked against the log."""

from foldline.runtime import (
    AgentConfigured,
    AssistantMessage,
    CheckpointRecorded,
    LimitLearned,
    Redacted,
    ResultsPruned,
    Rewound,
    ThinkingDropped,
    Withheld,
)

RESETS = (
    CheckpointRecorded
    | ResultsPruned
    | AgentConfigured
    | ThinkingDropped
    | LimitLearned
    | Rewound
    | Redacted
    | Withheld
)


def contents(request):
    return [request.instructions, request.tools, *request.messages]


def extends(later, earlier):
    return contents(later)[: len(contents(earlier))] == contents(earlier)


async def check_requests(kernel, session, requests, after=0):
    """`requests` are those that the log's replies answered, in order, from the event `after` on."""
    events = await kernel.read_events(session)
    places = [event.asked_at for event in events[after:] if isinstance(event, AssistantMessage) and event.asked_at]
    assert len(places) == len(requests)
    for index, (at, request) in enumerate(zip(places, requests, strict=True)):
        assert contents(await kernel.read_context(session, at)) == contents(request), "The view is the log's."
        if index and not any(isinstance(event, RESETS) for event in events[places[index - 1] : at]):
            assert extends(request, requests[index - 1]), "A request only grows at its end."
