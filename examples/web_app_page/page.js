// The page. Whatever a user, a model or a tool wrote goes in as a text node, and never as HTML.
import { apply, chunksOf, request } from "./stream.js";

const $ = (id) => document.getElementById(id);
const number = (value) => value.toLocaleString("en");
const newId = () => crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);
const getJson = async (path, signal) => (await request(path, undefined, signal)).json();

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter(Boolean));
  return made;
}

const button = (label, onclick, className = "quiet") => element("button", { className, onclick }, label);

// The chat that is open

let chat; // { id, messages, running, connection }

const route = (name) => `api/chat/${encodeURIComponent(chat.id)}/${name}`;

function openChat() {
  chat?.connection.abort(); // This only stops listening. The turn goes on, and is rejoined when the chat is opened again.
  if (!location.hash) history.replaceState(null, "", `#${newId()}`);
  chat = { id: location.hash.slice(1), messages: [], running: false, connection: new AbortController() };
  $("gauge").hidden = true;
  showMessages();
  $("draft").focus();
  converse();
}

/** Sends `body`, if there is one, and shows the reply. It ends with the page as the server's log has it. */
async function converse(body) {
  chat.connection.abort();
  const { signal } = (chat.connection = new AbortController());
  chat.running = false;
  const report = (error) => signal.aborted || showProblem(error);
  showProblem();
  if (body) await showReply(request("api/chat/", { id: chat.id, ...body }, signal), signal).catch(report);
  await catchUp(signal).catch(report);
  const sent = body?.messages[0];
  const wasRefused = sent?.role === "user" && !chat.messages.some(({ id }) => id === sent.id);
  if (wasRefused && !signal.aborted) $("draft").value ||= textOf(sent);
}

async function catchUp(signal) {
  const isListed = await reload(signal);
  while (chat.messages.at(-1)?.metadata?.status === "running") {
    chat.messages.at(-1).parts = []; // The stream starts at the beginning of the reply.
    await showReply(request(route("stream"), undefined, signal), signal);
    await reload(signal);
  }
  if (!isListed) return;
  const gauge = await getJson(`api/chats/${encodeURIComponent(chat.id)}/gauge`, signal);
  await reload(signal); // The gauge has waited for any fold that the turn left running, and that is now in the history.
  showGauge(gauge);
}

async function showReply(responding, signal) {
  if (chat.messages.at(-1).role === "user") chat.messages.push({ role: "assistant", parts: [] });
  const reply = chat.messages.at(-1);
  chat.running = true;
  showMessages();
  try {
    const response = await responding;
    if (response.status === 204) return;
    showChats().catch(showProblem);
    for await (const chunk of chunksOf(response)) {
      apply(reply, chunk);
      if (chunk.type === "data-fold-progress") $("gauge").classList.toggle("folding", chunk.data.stage !== "ended");
      keepingPlace(() => $("messages").lastChild.replaceWith(messageElement(reply, chat.messages.length - 1)));
    }
  } finally {
    if (!signal.aborted) {
      chat.running = false;
      showMessages();
    }
  }
}

/** Returns whether the chat exists on the server. */
async function reload(signal) {
  const isListed = await showChats(signal);
  const messages = await getJson(route("messages"), signal);
  if (JSON.stringify(messages) !== JSON.stringify(chat.messages)) {
    chat.messages = messages;
    showMessages();
  }
  return isListed;
}

// What the user can do

const textOf = (message) => message.parts.map((part) => part.text ?? "").join("");

function send(text) {
  if (chat.running) return request(route("steer"), { text, id: newId() }).catch(showProblem);
  const message = { id: newId(), role: "user", parts: [{ type: "text", text }] };
  chat.messages.push(message);
  converse({ messages: [message] });
  $("scroller").scrollTop = $("scroller").scrollHeight;
}

function regenerate(place) {
  const messageId = chat.messages[place].id;
  chat.messages.length = place;
  converse({ messages: chat.messages.slice(-1), trigger: "regenerate-message", messageId });
}

function edit(place) {
  const { id } = chat.messages[place];
  const text = prompt("Edit your message. What followed it is taken back.", textOf(chat.messages[place]));
  if (!text?.trim()) return;
  chat.messages.splice(place, Infinity, { id, role: "user", parts: [{ type: "text", text }] });
  converse({ messages: chat.messages.slice(-1), messageId: id });
}

function answer(call, approved) {
  Object.assign(call, { state: "approval-responded", approval: { id: call.approval.id, approved } });
  converse({ messages: chat.messages.slice(-1) });
}

const resume = () => request(route("resume"), {}).then(() => converse(), showProblem);

// Drawing

const CALL_STATES = {
  "approval-requested": "Needs your approval",
  "output-available": "Done",
  "output-error": "Failed",
  "output-denied": "Denied",
};
const UNFINISHED = { stopped: "Stopped.", limit_reached: "The turn reached its limit." };

function partElement(part) {
  if (part.toolCallId) return callElement(part);
  switch (part.type) {
    case "text":
    case "reasoning":
      return element("p", { className: part.type }, part.text);
    case "data-steering":
      return element("p", { className: "steering" }, part.data.text);
    case "data-fold": {
      const { outcome, tokensBefore, tokensAfter } = part.data;
      if (outcome === "failed") return element("p", { className: "fold" }, "A fold failed. Nothing is lost.");
      const sizes = `Folded from ${number(tokensBefore)} to ${number(tokensAfter)} tokens`;
      return element("p", { className: "fold" }, `${sizes}. The full history is kept.`);
    }
  }
}

function callElement(call) {
  const shown = (value) => (typeof value === "string" ? value : JSON.stringify(value));
  const fields = Object.entries(call.input).flatMap(([key, value]) => [element("dt", {}, key), element("dd", {}, shown(value))]);
  const state = element("span", {}, CALL_STATES[call.state] ?? call.progress ?? "Running…");
  const outcome = call.errorText ?? call.output;
  const choices = [button("Approve", () => answer(call, true), "primary"), button("Deny", () => answer(call, false), "")];
  return element(
    "section",
    { className: `call ${call.state}` },
    element("header", {}, element("code", {}, call.type.replace("tool-", "")), state),
    element("dl", {}, ...fields),
    outcome !== undefined && element("p", {}, shown(outcome)),
    call.state === "approval-requested" && element("footer", {}, ...choices),
  );
}

function messageElement(message, place) {
  const isLast = place === chat.messages.length - 1;
  const { status, error } = message.metadata ?? {};
  const unfinished = error ?? UNFINISHED[status];
  const actions = element(
    "div",
    { className: "actions" },
    unfinished && element("span", { className: error ? "error" : "" }, unfinished),
    !chat.running && unfinished && isLast && button("Continue", resume),
    !chat.running && isLast && message.role === "assistant" && button("Regenerate", () => regenerate(place)),
    !chat.running && message.role === "user" && button("Edit", () => edit(place)),
  );
  return element("article", { className: message.role }, ...message.parts.map(partElement), actions);
}

function showMessages() {
  keepingPlace(() => $("messages").replaceChildren(...chat.messages.map(messageElement)));
  $("messages").ariaBusy = chat.running;
  $("welcome").hidden = chat.messages.length > 0;
  $("stop").hidden = !chat.running;
  $("send").textContent = chat.running ? "Steer" : "Send";
  $("draft").placeholder = chat.running ? "Say something while it works" : "Write a message";
}

/** Follows the end of the conversation, unless the user has scrolled away from it. */
function keepingPlace(change) {
  const scroller = $("scroller");
  const isAtEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 60;
  change();
  if (isAtEnd) scroller.scrollTop = scroller.scrollHeight;
}

function showGauge({ tokens, window, foldsAt }) {
  const parts = chat.messages.flatMap((message) => message.parts);
  const folds = parts.filter((part) => part.type === "data-fold" && part.data.outcome !== "failed").length;
  $("gauge-text").textContent = `${number(tokens)} of ${number(window)} tokens · ${folds} fold${folds === 1 ? "" : "s"}`;
  $("gauge-fill").style.width = `${(100 * tokens) / window}%`;
  $("gauge-mark").style.left = `${(100 * foldsAt) / window}%`;
  Object.assign($("gauge-bar"), { ariaValueNow: tokens, ariaValueMax: window });
  Object.assign($("gauge"), { hidden: false, className: "" });
}

/** Returns whether the open chat is among them. */
async function showChats(signal) {
  const chats = await getJson("api/chats", signal);
  const link = ({ id, title, status }) => element("a", { href: `#${id}`, className: status, ariaCurrent: id === chat.id }, title);
  const current = chats.find(({ id }) => id === chat.id);
  $("chats").replaceChildren(...chats.map(link));
  $("title").textContent = current?.title ?? "New chat";
  return Boolean(current);
}

function showProblem(error) {
  Object.assign($("problem"), { hidden: !error, textContent: error?.message ?? "" });
}

// Starting up

function start() {
  const user = document.cookie.match(/(?:^|; )user=([\w-]+)/)?.[1];
  if (!user) return $("sign-in").showModal();
  $("user").textContent = user;
  openChat();
}

$("sign-in").onclose = start;
$("sign-in").onsubmit = ({ target }) => void (document.cookie = `user=${target.user.value}; samesite=strict`);
$("sign-out").onclick = () => {
  document.cookie = "user=; max-age=0";
  location.assign(".");
};
$("new-chat").onclick = () => (location.hash = newId());
$("stop").onclick = () => request(route("stop"), {}).catch(showProblem);
$("composer").onsubmit = (event) => {
  event.preventDefault();
  const text = $("draft").value;
  $("draft").value = "";
  if (text.trim()) send(text);
};
$("draft").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("composer").requestSubmit();
};
for (const suggestion of $("welcome").querySelectorAll("button")) suggestion.onclick = () => send(suggestion.textContent);
onhashchange = start;
start();
