"""Starts the turn for a user's message: a new one, an edit, or one to answer anew. A retry finds the first's turn."""

from __future__ import annotations

from typing import Any

from foldline.kernel import InvalidCall, NotFound, SessionBusy, Turn
from foldline.runtime import Media, TurnEnded

from . import ids
from .access import Access
from .asgi import Refusal
from .commands import Outcome, Say
from .reading import Session
from .transcript import Parts, text_of


async def say(session: Session, access: Access, message: Say) -> Outcome:
    if ids.is_made_up(message.message_id):
        raise Refusal(409, "That message did not start a turn, so it cannot be edited or answered anew.")
    outcome = await _find_or_start(session, access, message)
    if access.metadata:
        has = (await session.info()).metadata
        if missing := {key: value for key, value in access.metadata.items() if key not in has}:
            await session.kernel.set_metadata(session.id, missing)
    return outcome


async def _find_or_start(session: Session, access: Access, message: Say) -> Outcome:
    turn_id = ids.turn_id_for(message.message_id, message.attempt)
    names_one_attempt = bool(message.attempt) or message.redo == "never"
    if names_one_attempt and (earlier := await session.turn(turn_id)):
        standing = await session.find_turn(message.message_id)
        if not standing or standing.turn_id != turn_id:
            raise Refusal(409, "That message has since been edited, answered anew or taken back.")
        if not await _is_same_message(session, earlier, message):
            try:  # A hook may have rewritten it, and only the kernel can tell.
                await _start(session, access, message, turn_id)
            except InvalidCall:
                raise Refusal(409, "Another message has that id. Give each message an id of its own.") from None
        return Outcome(earlier)

    old = None if message.redo == "never" else await session.find_turn(message.message_id, message.previous_id)
    # Two workers that get the same request at once must choose the same id, so that they run one turn between them.
    # It is made from the place of the turn that is replaced, which the other worker may just have taken back.
    if not names_one_attempt:
        replaced = old.first_seq if old else await session.just_taken_back(message.message_id)
        turn_id = ids.turn_id_for(message.message_id, str(replaced or ""))
    if not old:
        is_at_rest = (await session.info()).status in ("", "completed")  # Or else the last turn's calls get closed.
        return Outcome(await _start(session, access, message, turn_id), is_new=is_at_rest)
    if old.turn_id == turn_id or await _is_retry(session, old, message):
        return Outcome(old)
    try:
        await session.kernel.rewind(session.id, old.turn_id)
    except (NotFound, SessionBusy):
        standing = await session.find_turn(message.message_id, message.previous_id)
        if standing and standing.turn_id != turn_id:
            raise Refusal(409, "Another request has just changed the conversation. Reload it.") from None
    return Outcome(await _start(session, access, message, turn_id))


async def _is_retry(session: Session, old: Turn[Any], message: Say) -> bool:
    """Whether `old` is already the turn that the message asks for."""
    has_been_replaced = message.reply_id not in ("", ids.made_up("reply", old.first_seq))
    is_under_way = old.status == "running" and not message.reply_id
    if not (has_been_replaced or is_under_way or message.redo == "if_edited"):
        return False
    last = await session.last_turn()
    if not (last and last.turn_id == old.turn_id):
        if has_been_replaced:
            raise Refusal(409, "That reply has already been replaced. Reload the conversation.")
        return False
    return has_been_replaced or await _is_same_message(session, old, message)


async def _is_same_message(session: Session, turn: Turn[Any], message: Say) -> bool:
    def essence(parts: Parts) -> tuple[str, list[bytes]]:
        return text_of(parts), [part.data for part in parts if isinstance(part, Media)]

    return essence((await session.exchange(turn)).request) == essence(message.parts)


async def _start(session: Session, access: Access, message: Say, turn_id: str) -> Turn[Any]:
    """It waits for a turn that is ahead of it, in this process or in another."""
    while True:
        try:
            return await session.kernel.start_turn(
                session.id,
                message.parts,
                turn_id=turn_id,
                agent=access.agent,
                deps=access.deps,
                settings=access.settings,
                context=access.context,
            )
        except SessionBusy:
            if (twin := await session.turn(turn_id)) and twin.status == "running":
                return twin
            if not await _wait_for_running_turn(session):
                raise


async def _wait_for_running_turn(session: Session) -> bool:
    """False if there is none."""
    info = await session.info()
    if info.status != "running":
        return False
    async with session.kernel.follow(session.id, after=info.events) as updates:
        async for update in updates:
            if isinstance(update, TurnEnded):
                break
    return True
