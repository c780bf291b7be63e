"""Whether the plugin's calls agree with the engine's kernels, and its greedy text with stock's."""

import random
from typing import Any

from bench.engine.server import Answer, Prompt, Server

# Of a row's largest value. Two right kernels differ by a few roundings to bf16, each up to 2^-8.
CALL_TOLERANCE = 2**-5
# vLLM's kernels round the softmax's weights to e4m3, each by up to 2^-4.
E4M3_TOLERANCE = 2**-3
# Logits are bf16 too: those from 16 to 32 are 1/8 apart.
NEAR_TIE = 0.26

_QUESTIONS = (
    "The capital of France is",
    "def fibonacci(n):\n",
    "Explain in one paragraph why the sky is blue.\n",
    "Once upon a time, in a village by the sea,",
    "1, 1, 2, 3, 5, 8,",
    "A recipe for pancakes needs",
    "Question: What is 12 times 12?\nAnswer:",
    "The three primary colours are",
)


def text_batches() -> list[list[Prompt]]:
    ledger = "".join(f"On day {day}, the baker sold {day * 7 % 31} loaves. " for day in range(1, 200))
    short: list[Prompt] = [*_QUESTIONS]
    return [short, [*short[:2], *(f"{ledger}\n{each}" for each in _QUESTIONS)]]


def token_batches() -> list[list[Prompt]]:
    """Lengths at the edges of pages; a prompt of several chunks; repeats, for drafts; and a shared prefix."""
    draw = random.Random(0)

    def tokens(count: int, kinds: int = 31998) -> list[int]:
        return draw.choices(range(2, 2 + kinds), k=count)

    shared = tokens(3000)
    return [
        [tokens(length) for length in (1, 15, 16, 17, 9000, *(draw.randint(2, 3000) for _ in range(40)))],
        [tokens(700)],
        [tokens(40) * 20 for _ in range(5)],
        [shared],
        [shared + tokens(draw.randint(1, 200)) for _ in range(48)],
    ]


def fork_gap(ours: Answer, stock: Answer) -> float | None:
    """Where the texts first differ, how much likelier either thought its own token. None if they never do."""
    for a, b, our_choices, stock_choices in zip(
        ours.tokens, stock.tokens, ours.choices, stock.choices, strict=True
    ):
        if a != b:
            lowest = float("-inf")
            return max(
                our_choices[a] - our_choices.get(b, lowest), stock_choices[b] - stock_choices.get(a, lowest)
            )
    return None


def check(ours: Server, stock: Server | None, batches: list[list[Prompt]]) -> dict[str, Any]:
    compiled = ours.probe("kernels_compiled")
    ours.probe("take_comparisons")
    gaps, drifts, samples = [], [0.0], []
    for prompts in batches:
        answers, _ = ours.generate(prompts, 48, logprobs=5 if stock else None)
        samples.append(answers[0].text)
        for a, b in zip(answers, stock.generate(prompts, 48, logprobs=5)[0], strict=True) if stock else ():
            gaps.append(fork_gap(a, b))
            drifts.append(abs(a.choices[0].get(b.tokens[0], -100) - b.choices[0][b.tokens[0]]))
    forks = [gap for gap in gaps if gap is not None]
    calls = {
        name: {"count": int(n), "error": error} for name, (n, error) in ours.probe("take_comparisons").items()
    }
    result = {
        "calls": calls,
        "nvfp4_layers": ours.probe("nvfp4_layers_taken"),
        "compiled_at_start": compiled,
        "compiled_later": ours.probe("kernels_compiled") - compiled,
        "texts": {"compared": len(gaps), "forked": len(forks), "widest_gap": max(forks, default=0)},
        "first_token_drift": max(drifts),
        "samples": [each for each in samples if each],
    }
    faults = {
        "the plugin took no call": not calls,
        "a call disagrees with the engine's kernel": any(
            each["error"] > (E4M3_TOLERANCE if name == "e4m3" else CALL_TOLERANCE)
            for name, each in calls.items()
        ),
        "a text forks where there is no near tie": max(forks, default=0) > NEAR_TIE,
        "a first token's log-probability differs": max(drifts) > NEAR_TIE,
        "a kernel was compiled after start-up": result["compiled_later"],
    }
    return result | {"faults": [fault for fault, found in faults.items() if found]}
