// Makes each call with each JavaScript client, and prints what became of it.
import { createGoogleGenerativeAI } from "@ai-sdk/google";
import { createOpenAI } from "@ai-sdk/openai";
import { GoogleGenAI } from "@google/genai";
import { generateText, streamText } from "ai";

const [apiKey, calls] = process.argv.slice(2);

async function google(baseUrl, model, streamed) {
  const { models } = new GoogleGenAI({ apiKey, httpOptions: { baseUrl } });
  if (!streamed) return (await models.generateContent({ model, contents: "Hi" })).text;
  let text = "";
  for await (const reply of await models.generateContentStream({ model, contents: "Hi" })) {
    text += reply.text;
  }
  return text;
}

async function vercel(model, streamed) {
  const ask = { model, prompt: "Hi", maxRetries: 0 };
  if (!streamed) return (await generateText(ask)).text;
  let text = "";
  for await (const part of streamText({ ...ask, onError() {} }).fullStream) {
    if (part.type === "error") throw part.error;
    if (part.type === "text-delta") text += part.text;
  }
  return text;
}

const clients = {
  "@google/genai": google,
  "@ai-sdk/google": (url, model, streamed) =>
    vercel(createGoogleGenerativeAI({ apiKey, baseURL: `${url}/v1beta` })(model), streamed),
  "@ai-sdk/openai": (url, model, streamed) =>
    vercel(createOpenAI({ apiKey, baseURL: `${url}/v1` }).chat(model), streamed),
};

const outcomes = [];
for (const [client, ask] of Object.entries(clients)) {
  const getOutcome = (request) =>
    ask(...request).then(
      (text) => ({ text }),
      (error) => ({ error: error.message }),
    );
  // fetch drops an error frame that is still unread when the connection is aborted, so the event
  // loop must not be busy. Only the slow "gemini-late" requests overlap with others.
  const pending = [];
  for (const request of JSON.parse(calls)) {
    pending.push(getOutcome(request));
    if (request[1] !== "gemini-late") await pending.at(-1);
  }
  outcomes.push([client, await Promise.all(pending)]);
}
console.log(JSON.stringify(Object.fromEntries(outcomes)));
