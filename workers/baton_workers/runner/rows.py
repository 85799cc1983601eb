"""What the device knows of each running sequence, so that a step can start before the host has read the last one."""

from collections.abc import Sequence

import numpy as np
import torch

from baton_kernels.arithmetic import ceil_div
from baton_kernels.sampling.interface import IN_PROMPT, IS_STOP, MASK_BITS, LogitRules, SamplingBatch
from baton_workers.engine.step import Masks, NewRow
from baton_workers.runner.copies import upload

GREEDY_BELOW = 1e-5  # dividing by a smaller temperature can overflow
EVERY_TOKEN = -1  # a word of a mask
RULE_BYTES = 10  # for each row and token of the vocabulary: a count, a bias, its marks and its bit of a mask


class Rows:
    """The last row is `padding`, which fills a graph up. Its length is -1, the position that computes nothing."""

    def __init__(self, sequences: int, vocabulary: int, device: torch.device) -> None:
        rows = sequences + 1
        self.padding, self._vocabulary, self._device = sequences, vocabulary, device
        self.lengths = torch.full((rows,), -1, dtype=torch.int32, device=device)
        self.last_tokens = torch.zeros(rows, dtype=torch.int32, device=device)
        self._filters = torch.zeros((3, rows), device=device)  # temperature, top-p and min-p
        self._top_ks = torch.zeros(rows, dtype=torch.int32, device=device)
        self._seeds = torch.zeros(rows, dtype=torch.int64, device=device)
        self._ones = torch.ones(rows, dtype=torch.int32, device=device)
        self.rules = LogitRules(
            active=torch.zeros(rows, dtype=torch.uint8, device=device),
            penalties=torch.empty((rows, 3), device=device),
            first_stop=torch.empty(rows, dtype=torch.int32, device=device),
            counts=torch.empty((rows, vocabulary), dtype=torch.int32, device=device),
            marks=torch.empty((rows, vocabulary), dtype=torch.uint8, device=device),
            biases=torch.empty((rows, vocabulary), device=device),
            masks=torch.empty((rows, ceil_div(vocabulary, MASK_BITS)), dtype=torch.int32, device=device),
        )

    def start(self, new_rows: Sequence[NewRow]) -> torch.Tensor:
        """Give rows to new sequences. Returns the rows' numbers (int64)."""
        params = [new.sampling for new in new_rows]
        filters = [(p.temperature if p.temperature >= GREEDY_BELOW else 0, p.top_p, p.min_p) for p in params]
        rows, lengths, flat_filters, top_ks, seeds, active = upload(
            self._device,
            np.array([new.row for new in new_rows], np.int64),
            np.array([new.length for new in new_rows], np.int32),
            np.array(filters, np.float32).ravel(),
            np.array([p.top_k for p in params], np.int32),
            np.array([p.seed for p in params], np.int64),
            np.array([_has_rules(new) for new in new_rows], np.uint8),
        )
        self.lengths.index_copy_(0, rows, lengths)
        self._filters.index_copy_(1, rows, flat_filters.view(-1, 3).T)
        self._top_ks.index_copy_(0, rows, top_ks)
        self._seeds.index_copy_(0, rows, seeds)
        self.rules.active.index_copy_(0, rows, active)
        for new in filter(_has_rules, new_rows):
            self._write_rules(new)
        return rows

    def set_masks(self, masks: Masks) -> None:
        words = np.zeros((len(masks.rows), self.rules.masks.shape[1]), np.int32)
        for target, mask in zip(words, masks.rows.values(), strict=True):
            if mask is None:
                target[:] = EVERY_TOKEN
            else:
                target[: len(mask)] = mask[: len(target)]
        rows, flat = upload(self._device, np.array(list(masks.rows), np.int64), words.ravel())
        self.rules.masks.index_copy_(0, rows, flat.view(words.shape))

    def sampling(self, rows: torch.Tensor) -> SamplingBatch:
        """For the tokens that follow those in the cache."""
        temperature, top_p, min_p = self._filters.index_select(1, rows)
        top_k, seed, position = (column.index_select(0, rows) for column in (self._top_ks, self._seeds, self.lengths))
        return SamplingBatch(temperature, top_k, top_p, min_p, seed, position)

    def record(self, rows: torch.Tensor, tokens: torch.Tensor) -> None:
        """`rows` (int64) have drawn `tokens`."""
        self.last_tokens.index_copy_(0, rows, tokens)
        places = torch.add(tokens, rows, alpha=self._vocabulary)
        self.rules.counts.view(-1).index_add_(0, places, self._ones[: len(rows)])

    def _write_rules(self, new: NewRow) -> None:
        params, rules, row = new.sampling, self.rules, new.row
        marks = np.zeros(self._vocabulary, np.uint8)
        marks[new.prompt] = IN_PROMPT
        marks[new.stop_tokens] |= IS_STOP
        biases = np.zeros(self._vocabulary, np.float32)
        biases[list(params.logit_bias)] = list(params.logit_bias.values())
        counts = np.bincount(new.answer, minlength=self._vocabulary).astype(np.int32)
        penalties = np.array([params.repetition_penalty, params.presence_penalty, params.frequency_penalty], np.float32)
        uploaded = upload(self._device, marks, biases, counts, penalties)
        for table, values in zip((rules.marks, rules.biases, rules.counts, rules.penalties), uploaded, strict=True):
            table[row].copy_(values)
        rules.first_stop[row].fill_(new.first_stop)
        rules.masks[row].fill_(EVERY_TOKEN)


def _has_rules(new: NewRow) -> bool:
    return new.constrained or new.sampling.penalises or bool(new.sampling.logit_bias or new.stop_tokens)
