"""This module computes the loss that the fit minimises, and the accuracy that it reports."""

from collections.abc import Iterable

import torch
from torch import Tensor

from eagle3_gguf.training.corpus import TrainingBatch
from eagle3_gguf.training.network import Drafts, Network, Texts, Unrolling
from eagle3_gguf.training.tables import Tables

DEPTH = 3  # the number of draft steps that are trained
_DEPTH_WEIGHT = 0.8  # the weight of each depth's loss, relative to the one before
_LABEL_TEMPERATURE = 0.7
_MIN_LABEL_PROBABILITY = 0.01
# A draft is trained further only if the text's token has this fraction of its best guess's probability. At
# inference, nothing below a wrong token counts either.
_MIN_RELATIVE_PROBABILITY = 0.2
_FEATURE_NOISE = 0.15
_SAMPLED_RIVALS = 1536  # the number of negatives that the sampled softmax aims for
_HEAD_CHUNK = 4096  # the rows of the head that are scored at once


class Objective:
    """The loss and the accuracy of one network.

    `token_weights` holds the tokens' frequencies. The first `opening` tokens of each prompt are not trained
    on.
    """

    def __init__(self, network: Network, tables: Tables, token_weights: Tensor, opening: int) -> None:
        self._network, self._tables, self._opening = network, tables, opening
        device, count = tables.head.device, len(tables.tokens)
        # This maps each token to its row of the head. Tokens that it lacks, and -1, map to one past the end.
        self._head_rows = torch.full((len(tables.embedding) + 1,), count, device=device)
        self._head_rows[tables.tokens] = torch.arange(count, device=device)
        weights = token_weights.to(device)[tables.tokens] ** 0.75 + 0.5
        self._sampling_rates = (weights * (_SAMPLED_RIVALS / weights.sum())).clamp(max=1)
        if count <= _SAMPLED_RIVALS:
            self._sampling_rates.fill_(1)

    def _unroll(self, rows: TrainingBatch, noise: float = 0) -> Unrolling:
        features = self._network.scaled(rows.features)
        if noise:
            spread = features.square().mean(0).sqrt() if self._network.input_norm is None else 1.0
            features = features + (torch.rand_like(features) - 0.5) * (noise * 12**0.5 * spread)
        embeddings = self._tables.embedding[rows.tokens].float()
        return Unrolling(self._network, Texts(features, embeddings, rows.positions, rows.lengths))

    def loss(self, rows: TrainingBatch, prompt_share: float) -> Tensor:
        """Returns the cross-entropy with the target's probabilities.

        It covers the answers, and a random fraction `prompt_share` of the prompts' tokens.
        """
        drawn = torch.rand(len(rows.positions), device=rows.positions.device) < prompt_share
        trained = rows.in_answer | (drawn & (rows.positions >= self._opening))
        targets = rows.probabilities ** (1 / _LABEL_TEMPERATURE)
        targets = targets / targets.sum(1, keepdim=True)
        targets *= (targets >= _MIN_LABEL_PROBABILITY) & (
            self._head_rows[rows.labels] < len(self._tables.tokens)
        )
        needed = torch.cat([rows.labels[trained][targets[trained] > 0], rows.tokens])
        head, corrections, columns = self._sample_head(needed)

        unrolling = self._unroll(rows, _FEATURE_NOISE)
        drafts, total = unrolling.first(trained.nonzero()[:, 0]), torch.zeros((), device=head.device)
        for depth in range(DEPTH):
            at = drafts.rows + depth
            scores = torch.addmm(corrections, self._network.outputs(drafts), head.T).log_softmax(1)
            labelled = columns[rows.labels[at]]
            cost = -(scores.gather(1, labelled.clamp(min=0)) * targets[at] * (labelled >= 0)).sum()
            total = total + _DEPTH_WEIGHT**depth * cost
            log_probabilities, actual = scores.detach(), columns[rows.following[at]]
            of_actual = log_probabilities.gather(1, actual.clamp(min=0)[:, None])[:, 0]
            relative = (of_actual - log_probabilities.amax(1)).exp()
            continuing = (actual >= 0) & (relative >= _MIN_RELATIVE_PROBABILITY)
            if depth + 1 == DEPTH or not continuing.any():
                break
            drafts = unrolling.deeper(drafts.only(continuing))
        return total / trained.sum()

    def _sample_head(self, needed: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns some rows of the head, the corrections to their logits, and each token's column or -1.

        The rows are those `needed`, and a sample of the rest that is weighted to stand for all of it. So a
        step costs the same with any vocabulary.
        """
        rates = torch.cat([self._sampling_rates, self._sampling_rates.new_zeros(1)])
        rates[self._head_rows[needed]] = 1
        kept = (torch.rand_like(self._sampling_rates) < rates[:-1]).nonzero()[:, 0]
        columns = torch.full_like(self._head_rows, -1)
        columns[self._tables.tokens[kept]] = torch.arange(len(kept), device=kept.device)
        return self._tables.head[kept].float(), -rates[kept].log(), columns

    @torch.no_grad()
    def accuracy(self, batches: Iterable[TrainingBatch]) -> list[float]:
        """Returns, by depth, how often the best guess is the target's, given that earlier ones were right."""
        right, tried = [0] * DEPTH, [0] * DEPTH
        for rows in batches:
            unrolling = self._unroll(rows)
            drafts = unrolling.first(rows.in_answer.nonzero()[:, 0])
            for depth in range(DEPTH):
                at, guesses = drafts.rows + depth, self._guesses(drafts)
                is_right = guesses == rows.labels[at, 0]
                right[depth] += int(is_right.sum())
                tried[depth] += len(at)
                if depth + 1 == DEPTH or not (continuing := is_right & (guesses == rows.following[at])).any():
                    break
                drafts = unrolling.deeper(drafts.only(continuing))
        return [count / max(total, 1) for count, total in zip(right, tried, strict=True)]

    def _guesses(self, drafts: Drafts) -> Tensor:
        outputs = self._network.outputs(drafts)
        bests = [(outputs @ head.float().T).max(1) for head in self._tables.head.split(_HEAD_CHUNK)]
        part = torch.stack([best.values for best in bests]).argmax(0)
        place = torch.stack([best.indices for best in bests]).gather(0, part[None])[0]
        return self._tables.tokens[part * _HEAD_CHUNK + place]
