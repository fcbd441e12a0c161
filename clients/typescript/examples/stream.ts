// A streamed chat that resumes if it breaks, a cancelled call and a refused request.
//
//   npm run example -- 127.0.0.1:50051
import { setTimeout } from "node:timers/promises";

import { Code, ConnectError, canResume, connect, fieldViolations } from "@tercet/client";

const client = connect(process.argv[2] ?? "127.0.0.1:50051");

function chat(content: string) {
  return [{ kind: { case: "chat" as const, value: { messages: [{ role: "user", content }] } } }];
}

async function streamAnswer(): Promise<void> {
  const request = {
    prompts: chat("What is the capital of France?"),
    temperature: 0,
    maxTokens: 16,
    // Kept up to date, these three make the request ask for only what has not arrived.
    seed: undefined as bigint | undefined,
    weightVersion: "",
    resumeTokenIds: [] as number[],
  };
  for (let retries = 120; ; retries--) {
    try {
      for await (const response of client.streamGenerate({ request })) {
        request.seed ??= response.seed;
        request.weightVersion ||= response.weightVersion;
        for (const choice of response.choices) {
          request.resumeTokenIds.push(...choice.tokenIds);
          process.stdout.write(choice.text);
        }
      }
      return console.log();
    } catch (error) {
      if (!retries || !canResume(error)) throw error;
      await setTimeout(500);
    }
  }
}

// Aborting the call's signal stops the work on the server. Leaving the loop would not.
async function cancelStory(): Promise<void> {
  const controller = new AbortController();
  const request = { prompts: chat("Tell me a long story."), ignoreEos: true };
  try {
    for await (const _ of client.streamGenerate({ request }, { signal: controller.signal })) {
      controller.abort();
    }
  } catch (error) {
    if (ConnectError.from(error).code !== Code.Canceled) throw error;
    console.log("cancelled");
  }
}

async function showRefusal(): Promise<void> {
  try {
    await client.generate({ prompts: chat("Hello"), topP: 2 });
  } catch (error) {
    if (ConnectError.from(error).code !== Code.InvalidArgument) throw error;
    for (const { field, description } of fieldViolations(error)) {
      console.log(`refused ${field}: ${description}`);
    }
  }
}

await streamAnswer();
await cancelStory();
await showRefusal();
