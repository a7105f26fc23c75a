"""Sample and score groups of completions, with the work spread over all processes."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from accelerate.utils import gather_object

from rlkit.errors import RewardError
from rlkit.rewards.calling import Call
from rlkit.trainers.judging import Judge
from rlkit.trainers.rollout import Row
from rlkit.trainers.stream import Prompt
from rlkit.trainers.tally import Tally
from rlkit.trainers.trl_base import TRLBase

RESERVED_COLUMNS = ("prompt", "completion", "completion_ids")
Slot = tuple[Prompt, int | None]  # a place in the prompt's group, or None for its greedy completion


@dataclass
class Drawer:
    """Draws for training or for held-out prompts; the two use separate random numbers."""

    trainer: TRLBase
    judge: Judge
    tally: Tally = field(default_factory=Tally)
    held_out: bool = False
    logged: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))

    def draw(self, prompts: Sequence[Prompt], group_size: int) -> list[Row]:
        """`group_size` scored rows for each prompt, in order, and the same on every process."""
        slots = self._my_share(prompts, range(group_size))
        return self._score(self._generate(slots, group_size), slots)[: len(prompts) * group_size]

    def draw_greedy(self, prompts: Sequence[Prompt]) -> list[Row]:
        slots = self._my_share(prompts, [None])
        return self._score_unlogged(self._generate(slots, 1), slots)[: len(prompts)]

    def draw_pairs(self, prompts: Sequence[Prompt]) -> list[tuple[Row, Row]]:
        """A sampled and a greedy row for each prompt, from one pass over it. Rewards see them in separate calls."""
        sampled, greedy = self._my_share(prompts, [0]), self._my_share(prompts, [None])
        rows = self._generate(sampled + greedy, 1)
        scored = self._score(rows[: len(sampled)], sampled), self._score_unlogged(rows[len(sampled) :], greedy)
        return list(zip(*scored, strict=True))[: len(prompts)]

    def _my_share(self, prompts: Sequence[Prompt], members: Sequence[int | None]) -> list[Slot]:
        """TRL needs equally many rows on every process, so the last is repeated as needed. Callers drop the copies."""
        args = self.trainer.args
        slots = [(prompt, member) for prompt in prompts for member in members]
        share = math.ceil(len(slots) / args.world_size)
        start = args.process_index * share
        return [slots[min(index, len(slots) - 1)] for index in range(start, start + share)]

    def _generate(self, slots: Sequence[Slot], group_size: int) -> list[Row]:
        stream = self.trainer.args.seed, int(self.held_out)
        keys = [None if member is None else (*stream, prompt.position, member) for prompt, member in slots]
        texts, positions = [p.example["prompt"] for p, _ in slots], [p.position for p, _ in slots]
        with self.tally.timing("sample"):
            return self.trainer.generate_rows(texts, positions, keys, group_size)

    def _score(self, rows: list[Row], slots: Sequence[Slot]) -> list[Row]:
        with self.tally.timing("reward"):
            return self._score_and_gather(rows, self.call_for([prompt for prompt, _ in slots]))

    def _score_unlogged(self, rows: list[Row], slots: Sequence[Slot]) -> list[Row]:
        """Logged metrics describe samples, and not greedy rows."""
        return replace(self, logged=defaultdict(list))._score(rows, slots)

    def call_for(self, prompts: Sequence[Prompt]) -> Call:
        """The data set's columns for one row per entry of `prompts`."""
        names = [name for name in prompts[0].example if name not in RESERVED_COLUMNS]
        split = "held-out" if self.held_out else "training"
        return Call(
            columns={name: [prompt.example[name] for prompt in prompts] for name in names},
            labels=[f"row {prompt.index + 1} of the {split} prompts" for prompt in prompts],
            trainer_state=self.trainer.state,
        )

    def _score_and_gather(self, rows: list[Row], call: Call) -> list[Row]:
        """A reward that fails on one process fails on all, so that none is left waiting."""
        failure = None
        try:
            self.judge.score(rows, call, self.trainer.text_tokenizer)
        except RewardError as error:
            failure = error
        shares = gather_object([(rows, dict(call.metrics), failure and str(failure))])
        for _, metrics, message in shares:
            if message:
                raise failure or RewardError(message)
            for name, values in metrics.items():
                self.logged[name] += values
        return [row for share, _, _ in shares for row in share]

    def logged_means(self) -> dict[str, float]:
        """What reward functions passed to `log_metric`."""
        return {name: sum(values) / len(values) for name, values in self.logged.items()}
