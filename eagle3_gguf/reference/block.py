"""This module holds what the float32 block drafters have in common: rows, attention masks and heads.

These references follow the models' definitions and share no code with the converter or with llama.cpp, so
agreeing with them is evidence. Keep it that way: import nothing of the project's from outside this package.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

EMBEDDING, HEAD = "embed_tokens.weight", "lm_head.weight"
MARKOV_EMBEDDING, MARKOV_HEAD = "markov_head.markov_w1.weight", "markov_head.markov_w2.weight"
CONFIDENCE_HEAD = "confidence_head.proj.weight"


@dataclass(frozen=True)
class BlockDraft:
    """The drafts of one block."""

    logits: Tensor  # [drafts, vocabulary]; -inf where the head has no row
    tokens: list[int]
    confidences: Tensor | None  # [drafts], from 0 to 1


@dataclass(frozen=True)
class AttentionRule:
    """The rule for what a block's rows attend to in one layer."""

    window: int | None = None
    # Either each row sees what is less than `window` positions from itself, or all rows see the whole block
    # and the `window` positions before the anchor.
    window_follows_row: bool = False
    causal: bool = False

    def mask(self, context: int, positions: Tensor) -> Tensor:
        """Returns the attention mask for blocks at `positions`, which is [blocks, rows].

        It is True where a row attends. Its columns are the `context` positions, followed by the blocks' rows.
        """
        rows = positions.shape[1]
        starts, queries = positions[:, :1].repeat_interleave(rows, dim=0), positions.reshape(-1, 1)
        blocks = torch.arange(len(queries)) // rows
        keys = torch.cat([torch.arange(context), positions.flatten()])
        seen = torch.cat([keys[:context] < starts, blocks[:, None] == blocks], dim=1)
        if self.causal:
            seen &= keys <= queries
        if self.window is not None:
            seen &= (
                (queries - keys).abs() < self.window
                if self.window_follows_row
                else keys >= starts - self.window
            )
        return seen


class BlockReference(ABC):
    """A drafter that fills a block of positions in one pass. It keeps nothing between calls."""

    def __init__(
        self,
        weights: Mapping[str, Tensor],
        *,
        taps: Sequence[int],
        block_size: int,
        anchor_row_drafts: bool,
        mask_token: int,
        sights: Sequence[AttentionRule],
        vocabulary: int,
        eps: float,
    ) -> None:
        self.taps = tuple(taps)  # the target layers whose inputs it reads
        self.block_size = block_size
        self._idle_rows = 0 if anchor_row_drafts else 1  # the rows at a block's start that draft nothing
        self.most_drafts = block_size - self._idle_rows
        # This is the token of each of the head's rows. d2t holds offsets, not ids.
        self.head_tokens = torch.arange(len(weights[HEAD])) + weights.get("d2t", 0)
        self._weights = dict(weights)
        self._mask_token = mask_token
        self._sights = list(sights)  # the positions that each layer attends to
        self._vocabulary = vocabulary
        self._eps = eps

    def draft(
        self, features: Tensor, anchor: int, drafts: int | None = None, *, path: Sequence[int] = ()
    ) -> BlockDraft:
        """Returns greedy drafts to follow `anchor`, the token at position n.

        `features` holds the target's hidden states at positions 0..n-1. `path` dictates the first drafts.
        With it, a near tie that another implementation settles the other way does not change the Markov bias
        of the rows after it.
        """
        drafts = self.most_drafts if drafts is None else drafts
        if not 1 <= drafts <= self.most_drafts:
            raise ValueError(f"a block holds 1 to {self.most_drafts} drafts, not {drafts}")
        (states,) = self.states(features, torch.tensor([anchor]), torch.tensor([len(features)]), drafts)
        logits, chain = torch.full((drafts, self._vocabulary), -math.inf), [anchor]
        for index, (row, state) in enumerate(zip(logits, states, strict=True)):
            row[self.head_tokens] = self.head_logits(state, torch.tensor(chain[-1]))
            chain.append(path[index] if index < len(path) else int(row.argmax()))
        log_odds = self.confidence_logits(states, torch.tensor(chain[:-1]))
        return BlockDraft(logits, chain[1:], None if log_odds is None else log_odds.sigmoid())

    def states(self, features: Tensor, anchors: Tensor, starts: Tensor, drafts: int) -> Tensor:
        """Returns the states of the drafting rows before the final norm, as [blocks, drafts, width].

        Block b begins with the token anchors[b] at position starts[b]. It sees only the features before that,
        and no other block.
        """
        positions = starts[:, None] + torch.arange(self._idle_rows + drafts)
        tokens = torch.full_like(positions, self._mask_token)
        tokens[:, 0] = anchors
        states = self._backbone(
            self._context(features.float()),
            self._weights[EMBEDDING][tokens.flatten()].float(),
            torch.cat([torch.arange(len(features)), positions.flatten()]),
            [sight.mask(len(features), positions) for sight in self._sights],
        )
        return states.reshape(*positions.shape, -1)[:, self._idle_rows :]

    def head_logits(self, states: Tensor, previous: Tensor) -> Tensor:
        """Returns logits for `head_tokens`. `previous` holds the token that precedes each state's draft."""
        logits = self._norm("norm", states) @ self._weight(HEAD).T
        return logits + self._markov_bias(previous) if MARKOV_HEAD in self._weights else logits

    def confidence_logits(self, states: Tensor, previous: Tensor) -> Tensor | None:
        """Returns the log-odds that each draft is accepted, or None if there is no confidence head."""
        if CONFIDENCE_HEAD not in self._weights:
            return None
        inputs = self._confidence_state(states)
        if self._weights[CONFIDENCE_HEAD].shape[1] > states.shape[-1]:
            inputs = torch.cat([inputs, self._markov_state(previous)], dim=-1)
        return self._linear("confidence_head.proj", inputs)[..., 0]

    @abstractmethod
    def _context(self, features: Tensor) -> Tensor:
        """Returns the states from which every layer computes the context's keys and values."""

    @abstractmethod
    def _backbone(self, context: Tensor, x: Tensor, positions: Tensor, masks: Sequence[Tensor]) -> Tensor:
        """Runs the rows `x` through the layers. `positions` holds the context's, then the rows'."""

    @abstractmethod
    def _confidence_state(self, states: Tensor) -> Tensor:
        """Returns the rows' states in the form that the confidence head reads."""

    def _markov_state(self, previous: Tensor) -> Tensor:
        return self._weights[MARKOV_EMBEDDING][previous].float()

    def _markov_bias(self, previous: Tensor) -> Tensor:
        return self._markov_state(previous) @ self._weight(MARKOV_HEAD).T

    def _unit_rms(self, x: Tensor) -> Tensor:
        return x * torch.rsqrt(x.square().mean(dim=-1, keepdim=True) + self._eps)

    def _norm(self, name: str, x: Tensor) -> Tensor:
        return self._unit_rms(x) * self._weight(f"{name}.weight")

    def _linear(self, name: str, x: Tensor) -> Tensor:
        product = x @ self._weight(f"{name}.weight").T
        return product + self._weight(f"{name}.bias") if f"{name}.bias" in self._weights else product

    def _weight(self, name: str) -> Tensor:
        return self._weights[name].float()
