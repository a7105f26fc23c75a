"""rlkit's decoder. Rows take slots in one cache as others finish, and an episode's next turn goes on in its slot."""

from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from rlkit.policy.attention import taking_layouts, with_layout
from rlkit.policy.cache import Cache, Prefill, Step
from rlkit.policy.segments import Segment, Segments
from rlkit.policy.token_choice import Draft, Draws, SamplingParams
from rlkit.policy.transfer import upload

# The tokens between two looks at which rows have finished. On a CPU a look costs nothing, so there it is 1.
LOOK_EVERY = 8
PREFILL_TOKENS = 8192  # of one forward call, unless a single prompt is longer
ALIGNMENT = 16  # of the widths that attention sees, for a GPU's kernels
COMPILATIONS = 256  # of all decoders in a process


class _Placed(NamedTuple):
    draft: Draft
    slot: int
    cached: int  # how many of its tokens are there already


def _next_logits(model: PreTrainedModel, cache: Cache, tokens: Tensor, positions: Tensor, width: int) -> Tensor:
    return type(model).forward(model, **with_layout(tokens, positions, Step(cache, positions, width))).logits


def _common_length(first: np.ndarray, second: np.ndarray) -> int:
    size = min(len(first), len(second))
    return int((first[:size] == second[:size]).cumprod().sum())


class Decoder:
    """For a model that takes a packed row. The cache holds at most `token_budget` tokens, or else one row.

    With `compiled`, every step has the shape of the whole cache, which is kept, so that a GPU can replay it.
    """

    def __init__(self, model: PreTrainedModel, token_budget: int, compiled: bool = False) -> None:
        self.model, self.token_budget, self.compiled = model, token_budget, compiled
        self.cache = Cache(0, 0)
        self._slots: list[Draft | None] = []  # the rows that are going come first, and a finished one keeps its tokens
        self._logits_of: Callable[..., Tensor] = _next_logits
        if compiled:
            self._logits_of = torch.compile(_next_logits, fullgraph=True, dynamic=False, mode="reduce-overhead")

    def reserve(self, rows: int, length: int) -> None:
        """Make room for rows of up to this many tokens, as far as the budget allows. Growing empties the cache."""
        length += -length % ALIGNMENT
        if self.compiled:  # few shapes, and so few compilations
            rows, length = (1 << (size - 1).bit_length() for size in (max(rows, self.cache.slots), length))
        length = max(length, self.cache.capacity)
        slots = max(1, min(rows, self.token_budget // length))
        if length > self.cache.capacity or slots > self.cache.slots:
            self.cache, self._slots = Cache(slots, length), [None] * slots

    def release(self) -> None:
        """Forget all episodes, since the weights may change."""
        self.cache = self.cache if self.compiled else Cache(0, 0)
        self._slots = [None] * self.cache.slots

    @torch.no_grad()  # `inference_mode` would turn off autocast's cache of weights
    def decode(self, drafts: Sequence[Draft], params: SamplingParams) -> None:
        """Draw until every draft has finished."""
        self.reserve(len(drafts), max(len(draft.ids) + draft.left for draft in drafts))
        cached = {draft.request.episode for draft in self._slots if draft} - {None}
        waiting = deque(sorted(drafts, key=lambda draft: draft.request.episode not in cached))
        with taking_layouts(self.model):
            while waiting or self._going():
                free = self.cache.slots - len(self._going())
                # A prefill stalls the other rows, so it waits until it can fill an eighth of the slots.
                if waiting and free >= min(len(waiting), max(1, self.cache.slots // 8)):
                    self._admit([waiting.popleft() for _ in range(min(free, len(waiting)))], params)
                else:
                    self._compact()
                    self._advance(params)

    def _going(self) -> list[int]:
        return [slot for slot, draft in enumerate(self._slots) if draft and not draft.finished]

    def _draws(self, drafts: Sequence[Draft], steps: int, params: SamplingParams) -> Draws:
        return Draws(drafts, steps, params, self.model.config.get_text_config().vocab_size, self.model.device)

    def _admit(self, drafts: Sequence[Draft], params: SamplingParams) -> None:
        """Give each draft a slot, read its new tokens, and draw its first."""
        earlier = {d.request.episode: (slot, len(d.ids) - 1) for slot, d in enumerate(self._slots) if d}
        earlier.pop(None, None)
        taken = {earlier[draft.request.episode][0] for draft in drafts if draft.request.episode in earlier}
        free = iter(sorted({*range(self.cache.slots)} - taken - {*self._going()}))
        alike = defaultdict(list)  # wherever they stand: an evaluation's greedy rows follow all of its sampled ones
        for draft in drafts:
            slot, cached = earlier.get(draft.request.episode) or (next(free), 0)
            self._slots[slot] = draft
            alike[draft.ids.tobytes(), cached].append(_Placed(draft, slot, cached))

        chunks: list[list[list[_Placed]]] = []
        room = 0
        for (_, start), twins in alike.items():
            size = len(twins[0].draft.ids) - start
            if size > room:
                chunks.append([])
                room = PREFILL_TOKENS
            chunks[-1].append(twins)
            room -= size
        for chunk in chunks:
            draws = self._draws([draft for twins in chunk for draft, _, _ in twins], 1, params)
            draws.draw(self._prefill(chunk))
            draws.finish()

    def _prefill(self, chunk: list[list[_Placed]]) -> Tensor:
        """Each list holds drafts with the same ids. Returns the logits after each draft's last token.

        What a prompt starts with in common with the one before it, such as a system prompt, is not computed again.
        """
        pieces, segments, sources, targets, end = [], [], [], [], 0
        before: np.ndarray = np.arange(0)  # the last whole prompt
        places: np.ndarray = np.arange(0)  # of its tokens in the row
        for twins in chunk:
            draft, slot, cached = twins[0]
            start = cached or _common_length(before, draft.ids[:-1])
            new = np.arange(start, len(draft.ids))
            written = np.concatenate([places[: start - cached], end + new - start])
            if not cached:
                before, places = draft.ids, written
            pieces.append(np.stack([draft.ids[start:], new]))
            segments.append(Segment(len(new), slot * self.cache.capacity + np.arange(len(draft.ids))))
            sources += [written] * len(twins)
            targets += [slot * self.cache.capacity + np.arange(cached, len(draft.ids)) for _, slot, _ in twins]
            end += len(new)
        last = np.cumsum([size for size, _ in segments]) - 1
        owners = np.repeat(np.arange(len(chunk)), list(map(len, chunk)))
        arrays = [np.concatenate(pieces, axis=1), np.concatenate(sources), np.concatenate(targets), last, owners]
        row, source, target, keep, owner = upload(arrays, self.model.device)
        layout = Prefill(self.cache, Segments(segments, self.model.device), source, target)
        logits = (
            type(self.model).forward(self.model, **with_layout(row[:1], row[1:], layout), logits_to_keep=keep).logits[0]
        )
        return logits.index_select(0, owner.to(logits.device))

    def _compact(self) -> None:
        """Swap the rows that are going into the first slots, so that a step computes no others."""
        going = self._going()
        late = [slot for slot in going if slot >= len(going)]
        if late and not self.compiled:
            pairs = list(zip(late, sorted({*range(len(going))} - {*going}), strict=True))
            pairs += [
                (hole, slot) for slot, hole in pairs if (d := self._slots[hole]) and d.request.episode is not None
            ]
            before = list(self._slots)
            self._slots = [None if slot in late else draft for slot, draft in enumerate(before)]
            for source, target in pairs:
                self._slots[target] = before[source]
            width = max(len(draft.ids) for source, _ in pairs if (draft := before[source]))
            self.cache.move([source for source, _ in pairs], [target for _, target in pairs], width, self.model.device)

    def _advance(self, params: SamplingParams) -> None:
        """A few steps, during which the host never waits for the device."""
        going = self._going()
        drafts = [draft for draft in self._slots if draft and not draft.finished]
        steps = min(1 if self.model.device == torch.device("cpu") else LOOK_EVERY, max(d.left for d in drafts))
        draws, longest = self._draws(drafts, steps, params), max(len(draft.ids) for draft in drafts)
        if self.compiled:
            self._advance_whole(draws, going, steps)
        else:
            for step in range(steps):
                width = min(longest + step + -(longest + step) % ALIGNMENT, self.cache.capacity)
                tokens, positions = draws.tokens[:, None], draws.positions[:, step, None]
                draws.draw(self._logits_of(self.model, self.cache, tokens, positions, width)[:, 0])
        draws.finish()

    def _advance_whole(self, draws: Draws, going: list[int], steps: int) -> None:
        """An idle slot computes a token too, and writes it where it has none cached."""
        idle = np.array([len(draft.ids) - 1 if draft else 0 for draft in self._slots])
        rows, resting = upload([np.array(going), idle], self.model.device)
        for store in (store for pair in self.cache.stores.values() for store in pair):
            torch._dynamo.mark_static_address(store)
        with torch._dynamo.config.patch(recompile_limit=COMPILATIONS):
            for step in range(steps):
                tokens = torch.zeros_like(resting).index_copy(0, rows, draws.tokens)[:, None]
                positions = resting.index_copy(0, rows, draws.positions[:, step])[:, None]
                logits = self._logits_of(self.model, self.cache, tokens, positions, self.cache.capacity)
                draws.draw(logits[:, 0].index_select(0, rows))
