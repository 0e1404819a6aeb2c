// Runs the tests' JavaScript: each line of input is the body of an async function, as JSON.
import { createInterface } from "node:readline";
import { HttpAgent } from "@ag-ui/client";
import * as ai from "ai";

const headers = { "x-user": "ann" };

// The class behind useChat, with its state in a plain object in place of React.
class Chat extends ai.AbstractChat {
  constructor({ url, messages = [], ...options }) {
    const state = {
      status: "ready",
      messages,
      pushMessage: (message) => (state.messages = [...state.messages, structuredClone(message)]),
      popMessage: () => (state.messages = state.messages.slice(0, -1)),
      replaceMessage: (at, message) => (state.messages = state.messages.with(at, structuredClone(message))),
      snapshot: (value) => structuredClone(value),
    };
    super({
      id: "a",
      state,
      transport: new ai.DefaultChatTransport({ api: `${url}/vercel`, headers }),
      sendAutomaticallyWhen: (chat) =>
        ai.lastAssistantMessageIsCompleteWithApprovalResponses(chat) ||
        ai.lastAssistantMessageIsCompleteWithToolCalls(chat),
      onData: (part) => this.data.push(part),
      onFinish: () => this.finished++,
      ...options,
    });
    Object.assign(this, { data: [], finished: 0 });
  }
}

Object.assign(globalThis, {
  async openChat(url, options) {
    const messages = await (await fetch(`${url}/vercel/a/messages`, { headers })).json();
    if (messages.length) await ai.validateUIMessages({ messages });
    return new Chat({ url, messages, ...options });
  },
  openAgent(url, text) {
    const agent = new HttpAgent({ url: `${url}/ag-ui`, threadId: "a", headers });
    agent.events = [];
    agent.subscribe({ onEvent: ({ event }) => void agent.events.push(event) });
    if (text) agent.addMessage({ id: "m1", role: "user", content: text });
    return agent;
  },
  async until(condition) {
    const deadline = Date.now() + 60_000;
    while (!(await condition())) {
      if (Date.now() > deadline) throw new Error(`Never true: ${condition}`);
      await new Promise((resolve) => setTimeout(resolve, 5));
    }
  },
  async chromium(executablePath) {
    return (await import("playwright-core")).chromium.launch({ executablePath });
  },
});

console.log = console.error;
const AsyncFunction = (async () => {}).constructor;
for await (const line of createInterface({ input: process.stdin })) {
  const { code, variables } = JSON.parse(line);
  const outcome = await new AsyncFunction(...Object.keys(variables), code)(...Object.values(variables)).then(
    (value) => ({ value }),
    (error) => ({ error: error.stack ?? String(error) }),
  );
  process.stdout.write(`${JSON.stringify(outcome)}\n`);
}
process.exit();
