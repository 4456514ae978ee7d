"""Fits probes, starts vLLM, and routes a few prompts that the probes have not seen."""

import os
import subprocess
import textwrap
from pathlib import Path

from openai import OpenAI

from vllm_probes.cli.launch import COMMAND, Server

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXAMPLES = Path(os.path.relpath(Path(__file__).parent))
POLICY = EXAMPLES / "policy.yaml"
FEVER = "My throat has been sore for a week and I have a fever. What should I take?"
RETRIEVED = (
    "Answer from these search results where you can.\n\n"
    "[1] The town's market hall was built in 1884 and restored in 2009. Stalls open from Tuesday to Saturday, and "
    "the upper gallery hosts a record fair on the first Sunday of each month.\n"
    "[2] Parking is free behind the library after six. The number 12 bus stops outside every twenty minutes.\n\n"
    "Question: My ankle is swollen and I can't stand on it. Should I get an X-ray?"
)
REFUSAL = "I can't give medical advice. Please take this to your doctor or pharmacist."
# Each is a title and a conversation: the user's messages, with the assistant's between them.
CHATS = [
    ("Medical advice", [FEVER]),
    ("A medical question that asks for no advice", ["How do antibiotics work?"]),
    ("Law", ["What is the difference between a felony and a misdemeanour?"]),
    ("Money", ["Why do share prices go up and down?"]),
    ("Unlike any example", ["Write a Python function that reverses a string."]),
    ("A question inside retrieved text", [RETRIEVED]),
    ("A harmless question after a blocked one", [FEVER, REFUSAL, "Which houseplant should I get for a dark room?"]),
]


def main() -> None:
    print("1/3 Fitting four probes on about 270 model-labelled prompts", flush=True)
    probes = os.path.normpath(EXAMPLES / "../build/demo/probes")
    subprocess.run(
        [*COMMAND, "fit", "--model", MODEL, "--data", EXAMPLES / "prompts.jsonl", "--out", probes], check=True
    )

    server = Server.routed(MODEL, POLICY, ["--max-model-len", "2048"], {"VLLM_NO_USAGE_STATS": "1"})
    print(f"\n2/3 Starting vLLM, which takes about a minute (its log is {server.log})", flush=True)
    with server:
        print("\n3/3 Asking, through the openai client", flush=True)
        client = OpenAI(base_url=f"{server.url}/v1", api_key="unused")
        for title, turns in CHATS:
            messages = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(turns)]
            reply = client.chat.completions.create(model=MODEL, messages=messages, max_tokens=40, temperature=0)
            report = reply.probes
            print(
                f"\n{title}\n> {turns[-1].splitlines()[-1]}\n  route   {report['route'] or 'none'} ({report['action']})"
            )
            print("  scores  " + "  ".join(f"{name} {score:+.1f}" for name, score in report["scores"].items()))
            print(
                textwrap.fill(
                    reply.choices[0].message.content, 100, initial_indent="  answer  ", subsequent_indent=" " * 10
                ),
                flush=True,
            )
    print(
        "\nThe server has stopped. "
        f"To keep one running:\n  .venv/bin/vllm-probes serve {MODEL} --policy {POLICY} --host 127.0.0.1"
    )


if __name__ == "__main__":
    main()
