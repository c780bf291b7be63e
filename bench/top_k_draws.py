"""Random top-k calls like those that engines send after an indexer."""

import random

from bench.trial import Case

# vLLM cuts a prompt into calls of at most 512 MiB of scores.
_MOST_SCORES = 1 << 27
_CONTEXTS = (32768, 131072, 163840, 202752)


def draw(chance: random.Random) -> Case:
    """A decode step, half the time in a graph whose bound is the whole context, or a chunk of a prompt."""
    k = chance.choice([512, 1024, 2048, 2048, 2048])
    context = chance.choice(_CONTEXTS)
    keys = round(512 * float((context / 512) ** chance.random()))
    scores = chance.choice(["normal", "indexer", "indexer", "narrow", "bf16", "levels"])
    case: Case = {"op": "top_k", "keys": keys, "k": k, "scores": scores}
    if chance.random() < 0.6:
        # The indexer pads its rows to a multiple of 256 scores.
        case |= {
            "rows": round(2 ** chance.uniform(0, 9)),
            "max_keys": chance.choice([context, keys + -keys % 256]),
        }
    else:
        rows = min(round(2 ** chance.uniform(7, 13)), keys, _MOST_SCORES // keys)
        case |= {"rows": rows, "max_keys": keys + -keys % 256, "causal": True}
    step = "prompt" if "causal" in case else "decode"
    return {"id": f"{step}/{case['rows']}x{keys}-of-{case['max_keys']}/k{k}/{scores}", **case}
