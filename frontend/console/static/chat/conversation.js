// The turns of a chat, and fitting them into the model's context.

import { startChat } from "../shared/api.js";

const MAX_REPLY_TOKENS = 2048; // A model that reasons needs most of them before it answers.
const TEMPERATURE = 0.3; // At the API's default of 1, a small model rambles.

const isTooLong = (error) => error.code === "context_length_exceeded";

/**
 * Ask `model`, an entry of `/v1/models`, leaving out as few of the oldest `turns` as make the rest
 * fit. Only the frontend can count tokens, so its refusal is the test. Gives what `startChat`
 * gives, and `numLeftOut`.
 */
export async function ask(model, turns, question, signal) {
  // The limit counts against the context, so a small model gets a small one.
  const limit = Math.min(MAX_REPLY_TOKENS, Math.ceil((model?.max_model_len ?? Infinity) / 4));
  const start = async (numLeftOut, maxTokens) => {
    const messages = [...turns.slice(numLeftOut).flatMap((turn) => turn.messages), question];
    const body = { model: model?.id, messages, max_tokens: maxTokens, temperature: TEMPERATURE };
    return { ...(await startChat(body, signal)), numLeftOut };
  };
  for (let numLeftOut = 0; numLeftOut <= turns.length; numLeftOut++) {
    try {
      return await start(numLeftOut, limit);
    } catch (error) {
      if (!isTooLong(error)) throw error;
    }
  }
  return start(turns.length, undefined); // After a long question, the reply gets the rest.
}
