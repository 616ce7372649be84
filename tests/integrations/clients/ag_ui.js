// A whole conversation with HttpAgent. After each part, what it has must equal the server's history.
import assert from "node:assert/strict";
import { randomUUID } from "node:crypto";
import { HttpAgent } from "@ag-ui/client";
import { PICTURE, plain, post, release, server, until } from "./shared.js";

const url = `${server}/ag-ui`;
const threadId = "thread";
let agent, events;

function run(parameters = {}) {
  const seen = (events = []);
  return agent.runAgent(parameters, { onEvent: ({ event }) => void seen.push(event) });
}

/** A run with no new message loads the history, and follows any turn that is running. */
function openTab() {
  agent = new HttpAgent({ url, threadId });
  return run();
}

function say(content, parameters) {
  agent.addMessage({ id: randomUUID(), role: "user", content });
  return run(parameters);
}

const last = (role) => agent.messages.findLast((message) => message.role === role);
const text = () => last("assistant")?.content;
const outcome = () => events.at(-1).outcome;
const hasNotice = (name) => events.some((event) => event.type === "CUSTOM" && event.name === `foldline.${name}`);

async function agrees() {
  const logged = await (await fetch(`${url}/${threadId}/messages`)).json();
  // A result's event has no `error`, and a fold that came during a call may stand on either side of its result.
  const isFold = (message) => message.role === "activity";
  const comparable = (messages) =>
    plain(messages).map(({ error, ...message }) => message).sort((one, other) => isFold(one) - isFold(other));
  assert.deepEqual(comparable(agent.messages), comparable(logged));
}

// Thinking, text, an attachment, calls and progress
await openTab();
await say([{ type: "text", text: "think" }, { type: "image", source: { type: "data", mimeType: "image/png", value: PICTURE } }]);
await agrees();
assert.deepEqual([last("reasoning").content, text()], ["Let me see.", "I have thought."]);

let running = say("build");
await until(() => hasNotice("tool-progress"));
await release();
await running;
await agrees();
assert.equal(last("tool").metadata.foldline.outcome, "failed");

// Approvals: one with a call queued behind it, one that is edited, one that is denied, and one that is passed over
for (const [payload, result] of [
  [{ approved: true }, "Paid 50."],
  [{ approved: true, editedArgs: { dollars: 5 } }, "Paid 5."],
  [{ approved: false, reason: "Too much." }, "The call was denied and not run. Too much."],
]) {
  await say("pay");
  await agrees();
  await openTab();
  const [{ id, toolCallId }] = agent.pendingInterrupts;
  await run({ resume: [{ interruptId: id, status: "resolved", payload }] });
  await agrees();
  assert.equal(agent.messages.find((message) => message.toolCallId === toolCallId).content, result);
}
await say("pay");
await say("count", { resume: [{ interruptId: agent.pendingInterrupts[0].id, status: "cancelled" }] });
await agrees();

// An external tool, and one whose tab was closed before it answered
for (const reloads of [false, true]) {
  await say("locate");
  if (reloads) await openTab();
  agent.addMessage({ id: randomUUID(), role: "tool", toolCallId: outcome().pendingToolCallIds[0], content: "Oslo" });
  await run();
  await agrees();
  assert.equal(text(), "Got Oslo");
}

// Withdrawn text
running = say("retract");
await until(() => text() === "Wrong");
await release();
await running;
await agrees();
assert.equal(text(), "Right");

// A closed tab, a reload and a rejoin
running = say("slow");
await until(() => text() === "So far");
await agent.detachActiveRun();
agent.abortController.abort();
running = openTab();
await until(() => text() === "So far");
await release();
await running;
await agrees();
assert.equal(text(), "So far, so good.");

// Steering, and a stop
running = say("slow");
await until(() => text() === "So far");
await post(`${url}/${threadId}/steer`, { text: "Be brief." });
await until(() => last("user").content === "Be brief.");
await post(`${url}/${threadId}/stop`);
await running;
await agrees();
assert.equal(outcome().type, "cancelled");

// A failure, regenerating, and an edit
await say("fail").catch(() => {});
assert.deepEqual([events.at(-1).type, events.at(-1).code], ["RUN_ERROR", "failed"]);
await agrees();
await say("count");
const before = text();
agent.setMessages(agent.messages.slice(0, -1));
await run();
await agrees();
assert.notEqual(text(), before);
const second = agent.messages.findIndex((message) => message.content === "build");
agent.setMessages([...agent.messages.slice(0, second), { ...agent.messages[second], content: "think" }]);
await run();
await agrees();
assert.equal(agent.messages.filter((message) => message.role === "user").length, 2);

// A fold in the middle of a turn
await say("fold");
await agrees();
const fold = last("activity").content;
assert.ok(fold.tokensAfter < fold.tokensBefore && hasNotice("fold-progress"));
console.log("done");
