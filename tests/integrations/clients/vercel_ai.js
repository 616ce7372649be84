// A whole conversation with the class behind useChat. After each part, what it has must equal the server's history.
import assert from "node:assert/strict";
import { PICTURE, plain, post, release, server, until } from "./shared.js";

const version = Number(process.argv[3]);
const ai = await import(version === 6 ? "ai6" : "ai");
const api = `${server}/vercel${version}`;
const id = `chat${version}`;
const located = [];
const notices = [];

class State {
  status = "ready";
  experimental_queuedMessages = [];
  constructor(messages) { this.messages = messages; }
  pushMessage(message) { this.messages = [...this.messages, structuredClone(message)]; }
  popMessage() { this.messages = this.messages.slice(0, -1); }
  replaceMessage(place, message) { this.messages = this.messages.map((old, n) => (n === place ? structuredClone(message) : old)); }
  snapshot(value) { return structuredClone(value); }
}

const history = async () => (await fetch(`${api}/${id}/messages`)).json();

async function openTab({ locates = true } = {}) {
  const tab = new (class extends ai.AbstractChat {})({
    id,
    state: new State(await history()),
    transport: new ai.DefaultChatTransport({ api }),
    sendAutomaticallyWhen: (chat) =>
      ai.lastAssistantMessageIsCompleteWithApprovalResponses(chat) || ai.lastAssistantMessageIsCompleteWithToolCalls(chat),
    onData: (part) => notices.push(part),
    onToolCall({ toolCall }) {
      if (!locates) return;
      located.push(toolCall.toolName);
      tab.addToolOutput({ tool: toolCall.toolName, toolCallId: toolCall.toolCallId, output: { city: "Oslo" } });
    },
  });
  return tab;
}

let chat = await openTab();
const parts = (type) => chat.lastMessage.parts.filter((part) => part.type === type);
const isWithdrawn = (part) => part.providerMetadata?.foldline?.withdrawn;
const text = () => parts("text").filter((part) => !isWithdrawn(part)).map((part) => part.text).join("");

async function settled(status = "completed") {
  await until(() => chat.lastMessage.metadata?.status === status && ["ready", "error"].includes(chat.status));
  assert.equal(chat.error?.message, chat.lastMessage.metadata.error);
  const logged = await history();
  await ai.validateUIMessages({ messages: logged });
  const comparable = (messages) =>
    plain(messages).map((message) => ({
      ...message,
      parts: message.parts
        .filter((part, n) => !isWithdrawn(part) && (part.type !== "step-start" || n < message.parts.length - 1))
        .map(({ approval, ...part }) => (version === 6 ? part : { ...part, approval })),
    }));
  assert.deepEqual(comparable(chat.messages), comparable(logged));
}

// Thinking, text, an attachment, calls and progress
await chat.sendMessage({ text: "think", files: [{ type: "file", mediaType: "image/png", url: `data:image/png;base64,${PICTURE}` }] });
await settled();
assert.deepEqual([parts("reasoning")[0].text, text()], ["Let me see.", "I have thought."]);

let sent = chat.sendMessage({ text: "build" });
await until(() => notices.some((part) => part.type === "data-tool-progress" && part.data.message === "1 of 2"));
await release();
await settled();
assert.deepEqual(parts("tool-build")[0].output, { built: 2 });
assert.equal(parts("tool-crash")[0].state, "output-error");

// Approvals: one with a call queued behind it, one that is edited, and one that is denied
for (const [answer, state, dollars] of [
  [() => ({ approved: true }), "output-available", 50],
  [(id) => ({ approved: true, options: { body: { editedArgs: { [id]: { dollars: 5 } } } } }), "output-available", 5],
  [() => ({ approved: false, reason: "Too much." }), "output-denied", 50],
]) {
  await chat.sendMessage({ text: "pay" });
  await settled("awaiting_approval");
  chat = await openTab();
  const { id } = parts("tool-pay")[0].approval;
  await chat.addToolApprovalResponse({ id, ...answer(id) });
  await settled();
  assert.deepEqual([parts("tool-pay")[0].state, parts("tool-pay")[0].input], [state, { dollars }]);
}

// An external tool, and one whose tab was closed before it answered
await chat.sendMessage({ text: "locate" });
await settled();
assert.deepEqual([located, text()], [["locate"], 'Got {"city":"Oslo"}']);
await (await openTab({ locates: false })).sendMessage({ text: "locate" });
chat = await openTab();
await chat.resumeStream();
await settled();
assert.deepEqual(located, ["locate", "locate"]);

// Withdrawn text
sent = chat.sendMessage({ text: "retract" });
await until(() => text() === "Wrong");
await release();
await settled();
assert.deepEqual(parts("text").map((part) => part.text), version === 6 ? ["Wrong", "Right"] : ["Right"]);

// A closed tab, a reload and a rejoin
sent = chat.sendMessage({ text: "slow" });
await until(() => text() === "So far");
await chat.stop();
chat = await openTab();
sent = chat.resumeStream();
await until(() => text() === "So far");
await release();
await settled();
assert.equal(text(), "So far, so good.");
await chat.resumeStream();
await settled();

// Steering, and a stop
sent = chat.sendMessage({ text: "slow" });
await until(() => text() === "So far");
await post(`${api}/${id}/steer`, { text: "Be brief." });
await until(() => parts("data-steering").length);
await post(`${api}/${id}/stop`);
await sent;
await settled("stopped");

// A failure, regenerating, and an edit
await chat.sendMessage({ text: "fail" });
await settled("failed");
await chat.sendMessage({ text: "count" });
for (const options of [() => ({}), () => ({ messageId: chat.lastMessage.id })]) {
  const before = text();
  await chat.regenerate(options());
  await settled();
  assert.notEqual(text(), before);
}
await chat.sendMessage({ text: "think", messageId: chat.messages[2].id });
await settled();
assert.equal(chat.messages.length, 4);

// A fold in the middle of a turn
await chat.sendMessage({ text: "fold" });
await settled();
const [{ data: fold }] = parts("data-fold");
assert.ok(fold.tokensAfter < fold.tokensBefore && notices.some((part) => part.type === "data-fold-progress"));
console.log("done");
