"use strict";
// The session's data, and helpers. Whatever comes from the session is set as text, never as markup.

const byId = (id) => document.getElementById(id);
const { rows, data } = JSON.parse(byId("data").textContent);
const events = rows.map(([kind, title, at, texts, call], index) => ({
  seq: index + 1,
  kind,
  title,
  at,
  body: texts.filter(Boolean).join("\n"),
  call: call ? rows[call[0] - 1][3][call[1]] : "", // For a result, the call that it answers.
}));
const steps = data.steps.map(([seq, asked, tokens, cached, estimated, window, low, soft, high]) => (
  { seq, asked, tokens, cached, estimated, window, low, soft, high }));
const number = new Intl.NumberFormat("en").format;
const short = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 }).format;
const dates = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "medium" });
const when = (at) => (Number.isNaN(new Date(at).getTime()) ? "unknown time" : dates.format(at));

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function inSpans(spans) {
  return spans.flatMap(([first, last]) => events.slice(first - 1, last));
}

// Each event's `fate` is what last took it out of the view. Another program's compaction did not, so it yields to all.
for (const [first, last] of data.takenBack) {
  for (const event of events.slice(first - 1, last)) event.takenBack = true;
}
for (const shrink of data.shrinks) {
  const kept = new Set(shrink.kept), isRewind = shrink.kind === "rewind";
  for (const event of inSpans(shrink.spans)) {
    const isMessage = event.kind !== "control" && event.kind !== "fold";
    if (event.takenBack ? !isRewind : isRewind || shrink.undone || !isMessage || kept.has(event.seq)) continue;
    if (shrink.kind !== "imported" || !event.fate) event.fate = shrink;
  }
}
