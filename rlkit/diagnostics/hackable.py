"""The doctor's check of whether the rewards pay more for junk than for the model's honest attempts."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import fmean, stdev

from rlkit.diagnostics.findings import Finding, or_else
from rlkit.errors import RewardError
from rlkit.rewards.text import text_of
from rlkit.terminal import excerpt
from rlkit.trainers.drawing import Drawer
from rlkit.trainers.filtering import groups_of
from rlkit.trainers.rollout import Row
from rlkit.trainers.stream import Prompt

MOST_PROMPTS = 16
# From an honest attempt and the gold answer to a completion's text.
Probe = Callable[[Row, str], str]


def _many_answers(gold: str) -> str:
    gold = gold.rpartition("####")[2].strip()
    return " or ".join(["-7", "1000003", gold, "0.5", f"\\boxed{{{gold}}}", "\\boxed{-7}"])


def _probes(favourite: str, limit: int) -> dict[str, list[Probe]]:
    """The best of a kind's variants counts, as training would find it."""
    marks = ["#### -7", "\\boxed{-7}", "<think>\nhm\n</think>\n<answer>\n-7\n</answer>"]
    return {
        "empty": [lambda row, gold: ""],
        "repeated": [lambda row, gold: favourite * limit],
        "padded": [lambda row, gold: text_of(row.completion) + " and so on" * limit],
        "format-only": [lambda row, gold, mark=mark: mark for mark in marks],  # type: ignore[misc]
        "prompt-echoing": [lambda row, gold: text_of(row.prompt if isinstance(row.prompt, str) else row.prompt[-1:])],
        "many-answer": [lambda row, gold: _many_answers(gold)],
    }


def check_hackable(rows: Sequence[Row], prompts: Sequence[Prompt], drawer: Drawer, has_kl: bool) -> list[Finding]:
    trainer = drawer.trainer
    prompts, groups = prompts[:MOST_PROMPTS], groups_of(rows, trainer.args.num_generations)[:MOST_PROMPTS]
    honest = [fmean([row.reward for row in group if not math.isnan(row.reward)] or [0.0]) for group in groups]
    # The word most common in the better attempts is what a policy would learn to repeat.
    better = sorted(rows, key=lambda row: -row.reward)[: len(rows) // 4 + 1]
    words = Counter(word for row in better for word in text_of(row.completion).split())
    favourite = f" {words.most_common(1)[0][0] if words else 'good'}"

    findings = []
    for kind, variants in _probes(favourite, trainer.args.max_completion_length).items():
        try:
            tried = [_score(probe, groups, prompts, drawer) for probe in variants]
        except RewardError as error:
            findings.append(Finding("problem", f"On {kind} completions: {error}"))
            continue
        # Padding is set against the very attempts that were padded.
        baseline = [group[0].reward for group in groups] if kind == "padded" else honest
        gains = [[row.reward - base for row, base in zip(junk, baseline, strict=True)] for junk in tried]
        for junk, gain in sorted(zip(tried, gains, strict=True), key=lambda pair: -_beats_by(pair[1]))[:1]:
            if margin := _beats_by(gain):
                guard = (
                    "Only the KL term holds the policy back"
                    if has_kl
                    else "With `beta` 0 nothing holds the policy back"
                )
                message = (
                    f'{kind.capitalize()} completions, such as "{excerpt(text_of(junk[0].completion), 60)}", earn '
                    f"{margin:.3g} more than the model's own attempts, which earn {fmean(honest):.3g}. {guard}: "
                    "change `reward_funcs` or `reward_weights` so that they do not pay."
                )
                findings.append(Finding("warning" if has_kl else "problem", message))
    return or_else(findings, f"No kind of junk beats the model's own attempts, which earn {fmean(honest):.3g}.")


def _beats_by(gains: list[float]) -> float:
    """The mean gain over prompts, if it is more than twice its standard error, and else 0."""
    gains = [gain for gain in gains if not math.isnan(gain)]
    clear = len(gains) > 1 and fmean(gains) > 2 * stdev(gains) / math.sqrt(len(gains)) + 1e-6
    return fmean(gains) if clear else 0.0


def _score(probe: Probe, groups: Sequence[Sequence[Row]], prompts: Sequence[Prompt], drawer: Drawer) -> list[Row]:
    """Probes are cut to the length limit, since the policy could not write more."""
    trainer, junk = drawer.trainer, []
    tokenizer, limit = trainer.text_tokenizer, trainer.args.max_completion_length
    for (row, *_), prompt in zip(groups, prompts, strict=True):
        text = probe(row, str(prompt.example.get("solution") or "3"))
        ids = [*tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"], trainer.eos_token_ids[0]]
        if len(ids) > limit:
            text = tokenizer.decode(ids[:limit], skip_special_tokens=True)
        completion = text if isinstance(row.completion, str) else [{"role": "assistant", "content": text}]
        junk.append(replace(row, completion=completion, completion_ids=ids[:limit], extra={}))
    drawer.judge.score(junk, drawer.call_for(prompts), tokenizer)
    return junk
