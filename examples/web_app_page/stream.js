// A small client for the AI SDK's UI message stream, so that the page needs no build step. `useChat` does the same.

/** A GET, or a POST if there is a body. It throws the server's own words if it is refused. */
export async function request(path, body, signal) {
  const post = { method: "POST", headers: { "content-type": "application/json" }, body: JSON.stringify(body) };
  const response = await fetch(path, { ...(body && post), signal });
  if (response.ok) return response;
  const refusal = await response.json().catch(() => ({}));
  throw new Error(refusal.error ?? `The server answered ${response.status}.`);
}

/** The chunks of a response, from its server-sent events. */
export async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const events = (unfinished + read.value).split("\n\n");
    unfinished = events.pop();
    for (const event of events) if (event.startsWith("data: {")) yield JSON.parse(event.slice("data: ".length));
  }
}

/** Changes the assistant's message as one chunk says. */
export function apply(message, chunk) {
  const { parts } = message;
  const { type, ...fields } = chunk;
  const call = (id = chunk.toolCallId) => parts.find((part) => part.toolCallId === id);
  switch (type) {
    case "start":
      return Object.assign(message, { id: chunk.messageId, metadata: chunk.messageMetadata });
    case "message-metadata":
      return Object.assign(message, { metadata: chunk.messageMetadata });
    case "start-step":
      return parts.push({ type: "step-start" });
    case "reset-step":
      return parts.splice(parts.findLastIndex((part) => part.type === "step-start") + 1);
    case "text-start":
    case "reasoning-start":
      return parts.push({ type: type.replace("-start", ""), id: chunk.id, text: "" });
    case "text-delta":
    case "reasoning-delta":
      return (parts.findLast((part) => part.id === chunk.id).text += chunk.delta);
    case "tool-input-available":
      if (!call()) parts.push({ type: `tool-${chunk.toolName}`, toolCallId: chunk.toolCallId });
      return Object.assign(call(), fields, { state: "input-available" });
    case "tool-approval-request":
      return Object.assign(call(), { state: "approval-requested", approval: { id: chunk.approvalId } });
    case "tool-output-available":
    case "tool-output-error":
    case "tool-output-denied":
      return Object.assign(call(), fields, { state: type.replace("tool-", "") });
    case "data-tool-progress":
      return Object.assign(call(chunk.data.toolCallId), { progress: chunk.data.message });
    case "data-fold":
    case "data-steering":
      return parts.push(chunk);
  }
}
