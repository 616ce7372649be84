import assert from "node:assert/strict";

export const server = process.argv[2];
export const PICTURE = "iVBORw0KGgo=";

// Both clients only warn of much that they cannot use.
console.warn = (...words) => assert.fail(`The client warned: ${words.join(" ")}`);

process.on("uncaughtException", (error) => {
  console.error(error.stack); // Node would also print both whole conversations.
  process.exit(1);
});

export const plain = (value) => JSON.parse(JSON.stringify(value));

export async function post(url, body = {}) {
  const response = await fetch(url, {
    method: "POST",
    headers: { "content-type": "application/json" },
    body: JSON.stringify(body),
  });
  assert.ok(response.ok, await response.text());
}

/** Lets the model or the tool that is waiting go on. */
export const release = () => post(`${server}/release`);

export async function until(holds) {
  for (const deadline = Date.now() + 8_000; !holds(); ) {
    assert.ok(Date.now() < deadline, `It never came to pass that ${holds}`);
    await new Promise((resolve) => setTimeout(resolve, 5));
  }
}
