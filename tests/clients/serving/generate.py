"""Continues prompts with vLLM, and writes the tokens with their log-probabilities as JSON."""

import json
import sys
from pathlib import Path

from vllm import LLM, SamplingParams


def main(settings, prompts, result):
    engine = LLM(skip_tokenizer_init=True, **json.loads(settings))
    sampling = SamplingParams(
        temperature=0,
        max_tokens=6,
        logprobs=0,
        prompt_logprobs=0,
        ignore_eos=True,
        detokenize=False,
    )
    scored = []
    for answer in engine.generate([{"prompt_token_ids": p} for p in json.loads(prompts)], sampling):
        (new,) = answer.outputs
        tokens = [*answer.prompt_token_ids, *new.token_ids]
        tables = [*answer.prompt_logprobs[1:], *new.logprobs]
        scores = [table[token].logprob for table, token in zip(tables, tokens[1:], strict=True)]
        scored.append({"tokens": tokens, "scores": scores})
    Path(result).write_text(json.dumps(scored))


if __name__ == "__main__":
    main(*sys.argv[1:])
