"""This module initialises a layer with circuits that would take most of a short training to learn.

Half of the heads are induction heads: they look for earlier occurrences of the current token, and pass on the
token that came next. The others attend to their own position, which is the only way for the current token to
reach the MLP.
"""

import math

import torch
from torch import Tensor

from eagle3_gguf.training.corpus import Corpus, TrainingBatch
from eagle3_gguf.training.network import Network
from eagle3_gguf.training.recipe import Shape
from eagle3_gguf.training.samples import block_size

_COPYING_DISTANCE = 2000  # Over this many positions, a channel used for matching rotates by under a radian.
_MATCH_SCORE, _SELF_SCORE = 6.5, 7.0
_RANDOM_SCALE = 0.3  # The random weights are kept at this scale, so that the heads can come to differ.
_RIDGE = 0.05
_SAMPLE_TOKENS = 8192


def regress(inputs: Tensor, outputs: Tensor) -> Tensor:
    """Returns the ridge regression matrix that predicts `outputs` from `inputs` of about unit scale."""
    covariance = inputs.T @ inputs / len(inputs)
    covariance.diagonal().add_(_RIDGE)
    solution: Tensor = torch.linalg.solve(covariance, inputs.T @ outputs / len(inputs))
    return solution.T


def measure_features(network: Network, features: Tensor) -> Tensor:
    """Sets the gains that bring each channel to unit scale, and returns the features as fc reads them."""
    sizes = network.normed(features).square().mean(0).sqrt()
    # Next to a huge channel, quantisation has rounded the others to zero. That must not give them a huge
    # gain.
    blocks = sizes.view(-1, block_size(len(sizes)))
    sizes = blocks.maximum(blocks.amax(1, keepdim=True) / 127).flatten()
    network.input_norm = 1 / sizes.clamp(min=0.01 * float(sizes.median()) + 1e-6)
    return network.scaled(features)


@torch.no_grad()
def prewired(shape: Shape, corpus: Corpus, embedding: Tensor) -> Network:
    """Returns a new network, initialised as this module describes from a sample of the corpus."""
    rows = TrainingBatch.of(
        next(corpus.batches(min(_SAMPLE_TOKENS, corpus.answer_tokens), 0)), torch.device("cpu")
    )
    network, typical = Network(shape), rows.positions >= min(corpus.opening, int(rows.positions.max()))
    width, size = shape.width, shape.head_size
    rotating = math.ceil(size / 2 * math.log(_COPYING_DISTANCE, shape.rope_base))
    static = torch.arange(size)[torch.arange(size) % (size // 2) >= rotating][:width]
    matched = torch.arange(len(static))

    # Fit fc so that the state's first channels identify the token at which the hidden states were taken.
    features = measure_features(network, rows.features[typical])
    reader = regress(features, network.normed(embedding[rows.tapped_tokens[typical]].float())[:, matched])
    network.fc[matched] = reader / (features @ reader.T).std().clamp(min=1e-3)
    network.down_proj.mul_(_RANDOM_SCALE)
    network.o_proj.mul_(0.5)

    heads = (each.view(shape.heads, size, -1) for each in (network.q_proj, network.k_proj, network.v_proj))
    outputs = network.o_proj.view(width, shape.heads, size).unbind(1)
    for head, (query, key, value, output) in enumerate(zip(*heads, outputs, strict=True)):
        if head < shape.heads // 2:
            for weights in (query, key, value, output):
                weights *= _RANDOM_SCALE
            strength = (_MATCH_SCORE * size**0.5 / len(static)) ** 0.5
            query[static, matched] += strength  # the current token, from the embedding
            key[static, width + matched] += strength  # an earlier token, from the state
            carried = torch.arange(-size * (head + 1), -size * head) % width
            value[torch.arange(size), carried] += 1
            output[carried, torch.arange(size)] += 1
        else:
            query *= (_SELF_SCORE / size**0.5) ** 0.5
            key.copy_(query)
            value[:, :width] *= 2**0.5
            value[:, width:] *= _RANDOM_SCALE
    return network
