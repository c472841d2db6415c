"""Briefly fits a Qwen3 block drafter from tiny_blocks to a target's texts, so that it is often right."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

from eagle3_gguf.reference.block import (
    CONFIDENCE_HEAD,
    EMBEDDING,
    HEAD,
    MARKOV_EMBEDDING,
    MARKOV_HEAD,
    BlockReference,
)
from eagle3_gguf.reference.qwen3_block import Qwen3BlockReference
from tests.support.tiny_blocks import BlockCheckpoint

_FROZEN = (EMBEDDING, HEAD, "d2t", "t2d")
# Random outputs would drown the embeddings, and take most of a short fit to unlearn.
_STARTS_AT_ZERO = ("o_proj.weight", "down_proj.weight", MARKOV_HEAD, CONFIDENCE_HEAD)
# With a quiet context, the rows learn to find their anchor before they learn the samples by heart.
_STARTS_QUIET = "hidden_norm.weight"
_NO_ROW = -100  # the label that cross_entropy skips

Sample = tuple[Sequence[int], Tensor]  # a text's tokens, and the hidden states at each position


def _loss(
    reference: BlockReference, tokens: Tensor, features: Tensor, starts: Tensor, rows: Tensor
) -> Tensor:
    """Returns the loss of the blocks at `starts`. `rows` gives each token's row in the reference's head."""
    positions = starts[:, None] + torch.arange(reference.most_drafts)
    previous, labels = tokens[positions], rows[tokens[positions + 1]]
    states = reference.states(features[: int(starts.max())], tokens[starts], starts, reference.most_drafts)
    logits = reference.head_logits(states, previous)
    losses = cross_entropy(logits.flatten(0, 1), labels.flatten(), ignore_index=_NO_ROW, reduction="none")
    losses = losses.reshape(labels.shape)
    if (odds := reference.confidence_logits(states, previous)) is not None:
        right = (logits.argmax(dim=-1) == labels).float()
        losses = losses + binary_cross_entropy_with_logits(odds, right, reduction="none")
    # A draft counts only if those before it were accepted.
    return (losses * 0.75 ** torch.arange(reference.most_drafts)).mean()


def fit(
    checkpoint: BlockCheckpoint, embedding: Tensor, head: Tensor, samples: Sequence[Sample], steps: int, *,
    anchors: int = 32, rate: float = 0.05, seed: int = 0,
) -> BlockCheckpoint:  # fmt: skip
    """Returns the checkpoint with fitted weights. Each step takes `anchors` blocks from one sample.

    It starts afresh, and leaves the embedding and the head as they are.
    `rate` is relative to a random matrix's entries.
    """
    whole = Qwen3BlockReference(checkpoint.config, checkpoint.tensors, embedding, head)
    drafts = whole.most_drafts
    texts = [(torch.as_tensor(tokens), torch.as_tensor(features)) for tokens, features in samples]
    texts = [(tokens, features) for tokens, features in texts if len(tokens) > drafts + 1]
    if not texts:
        raise ValueError(f"no sample has the {drafts + 2} tokens that one block needs")

    # Most of a real vocabulary never occurs, and its logits would be most of the work.
    occurs = torch.isin(torch.arange(len(embedding)), torch.cat([tokens for tokens, _ in texts]))
    kept = occurs[whole.head_tokens]
    rows = torch.full((len(embedding),), _NO_ROW)
    rows[whole.head_tokens[kept]] = torch.arange(int(kept.sum()))

    trained = {
        name: tensor.float() * (0 if name.endswith(_STARTS_AT_ZERO) else 1)
        for name, tensor in checkpoint.tensors.items()
        if name not in _FROZEN
    }
    trained[_STARTS_QUIET] *= 0.1
    if MARKOV_HEAD in trained:
        trained[MARKOV_HEAD] = trained[MARKOV_HEAD][kept]
        trained[MARKOV_EMBEDDING][~occurs] = 0
    tables = {EMBEDDING: embedding, HEAD: head} | checkpoint.tensors
    reference = Qwen3BlockReference(checkpoint.config, trained, tables[EMBEDDING], tables[HEAD][kept].float())

    groups = [
        {"params": [each.requires_grad_()], "lr": rate / each.shape[-1] ** 0.5} for each in trained.values()
    ]
    optimizer = torch.optim.Adam(groups, betas=(0.9, 0.98), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / 10, 1 - step / steps)
    )
    random = torch.Generator().manual_seed(seed)
    for index in torch.randint(len(texts), (steps,), generator=random).tolist():
        tokens, features = texts[index]
        starts = 1 + torch.randperm(len(tokens) - drafts - 1, generator=random)[:anchors]
        optimizer.zero_grad()
        _loss(reference, tokens, features, starts, rows).backward()
        optimizer.step()
        schedule.step()

    fitted = {name: tensor.detach() for name, tensor in trained.items()}
    if MARKOV_HEAD in fitted:
        blank = torch.zeros(checkpoint.tensors[MARKOV_HEAD].shape)
        fitted[MARKOV_HEAD] = blank.index_put((kept,), fitted[MARKOV_HEAD])
    tensors = {name: fitted.get(name, old).to(old.dtype) for name, old in checkpoint.tensors.items()}
    return replace(checkpoint, tensors=tensors)
