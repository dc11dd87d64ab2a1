// Keeps chats of the AI SDK for tests/protocols/vercel/client.py. The argument names the package: `ai` or `ai6`.
import { serve } from "./commands.mjs";

const ai = await import(process.argv[2]);
const chats = new Map();

// What `useChat` wraps, with its state in an object in place of React's.
class Chat extends ai.AbstractChat {
  constructor(id) {
    const state = {
      status: "ready",
      messages: [],
      pushMessage: (message) => state.messages.push(structuredClone(message)),
      popMessage: () => state.messages.pop(),
      replaceMessage: (index, message) => (state.messages[index] = structuredClone(message)),
      snapshot: structuredClone,
    };
    const transport = {
      resumeStreamIsReplay: new ai.DefaultChatTransport().resumeStreamIsReplay,
      sendMessages: (options) => this.http.sendMessages(options),
      reconnectToStream: (options) => this.http.reconnectToStream(options),
    };
    // Each reply says what `sendAutomaticallyWhen` would do, so that a test can await each request.
    super({ id, state, transport, onToolCall: ({ toolCall }) => void this.clientCalls.push(toolCall) });
  }

  async load({ api, headers }) {
    const response = await fetch(`${api}/${encodeURIComponent(this.id)}/messages`, { headers });
    if (!response.ok) throw new Error(await response.text());
    this.messages = await response.json();
  }

  async cancel({ api, headers }) {
    await this.stop();
    await fetch(`${api}/${encodeURIComponent(this.id)}/cancel`, { method: "POST", headers });
  }

  setMessages(messages) {
    this.messages = messages;
  }
}

await serve(async ({ key, chatId, http, method, args }) => {
  if (!chats.has(key)) chats.set(key, new Chat(chatId));
  const chat = chats.get(key);
  const canned = http.frames && { fetch: async () => new Response(http.frames) };
  chat.http = new ai.DefaultChatTransport({ ...http, ...canned });
  chat.clientCalls = [];
  chat.clearError();
  let error = null;
  try {
    await chat[method](...args);
    if (chat.messages.length) await ai.validateUIMessages({ messages: chat.messages.filter((m) => m.parts.length) });
  } catch (thrown) {
    error = thrown.message;
  }
  const { messages, clientCalls } = chat;
  const rules = [ai.lastAssistantMessageIsCompleteWithApprovalResponses, ai.lastAssistantMessageIsCompleteWithToolCalls];
  const sendsByItself = rules.some((rule) => rule({ messages }));
  return { messages, error: error ?? chat.error?.message ?? null, client_calls: clientCalls, sends_by_itself: sendsByItself };
});
