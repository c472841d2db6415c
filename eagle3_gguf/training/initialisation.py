"""Sets a new layer up to do from its first step what would otherwise take most of a short training to find.

Half of its heads copy: they look for earlier places with the current token, and pass on the token that came
next. The others attend to their own position, which is the only way for the current token to reach the MLP.
"""

import math

import torch
from torch import Tensor

from eagle3_gguf.training.corpus import Corpus, TrainingBatch
from eagle3_gguf.training.network import Network
from eagle3_gguf.training.recipe import Shape
from eagle3_gguf.training.samples import block_size

_COPYING_REACH = 2000  # positions, over which a matching channel turns by under a radian
_MATCH_SCORE, _OWN_SCORE = 6.5, 7.0
_RANDOM_SHARE = 0.3  # of the random weights that stay, so that heads can come to differ
_RIDGE = 0.05
_SAMPLE_TOKENS = 8192


def regress(inputs: Tensor, outputs: Tensor) -> Tensor:
    """The matrix that best gives `outputs` from `inputs` of about unit size."""
    covariance = inputs.T @ inputs / len(inputs)
    covariance.diagonal().add_(_RIDGE)
    solution: Tensor = torch.linalg.solve(covariance, inputs.T @ outputs / len(inputs))
    return solution.T


def measure_features(network: Network, features: Tensor) -> Tensor:
    """Sets the gains that bring each channel to unit size, and returns the features as fc then reads them."""
    sizes = network.normed(features).square().mean(0).sqrt()
    # Beside a huge channel, the shards have rounded the others away. That must not earn them a huge gain.
    blocks = sizes.view(-1, block_size(len(sizes)))
    sizes = blocks.maximum(blocks.amax(1, keepdim=True) / 127).flatten()
    network.input_norm = 1 / sizes.clamp(min=0.01 * float(sizes.median()) + 1e-6)
    return network.scaled(features)


@torch.no_grad()
def prewired(shape: Shape, corpus: Corpus, embedding: Tensor) -> Network:
    rows = TrainingBatch.of(
        next(corpus.batches(min(_SAMPLE_TOKENS, corpus.answer_tokens), 0)), torch.device("cpu")
    )
    network, typical = Network(shape), rows.positions >= min(corpus.opening, int(rows.positions.max()))
    width, size = shape.width, shape.head_size
    turning = math.ceil(size / 2 * math.log(_COPYING_REACH, shape.rope_base))
    still = torch.arange(size)[torch.arange(size) % (size // 2) >= turning][:width]
    matched = torch.arange(len(still))

    # The state's first channels come to say which token the taps were taken at.
    features = measure_features(network, rows.features[typical])
    reader = regress(features, network.normed(embedding[rows.tapped_tokens[typical]].float())[:, matched])
    network.fc[matched] = reader / (features @ reader.T).std().clamp(min=1e-3)
    network.down_proj.mul_(_RANDOM_SHARE)
    network.o_proj.mul_(0.5)

    heads = (each.view(shape.heads, size, -1) for each in (network.q_proj, network.k_proj, network.v_proj))
    outputs = network.o_proj.view(width, shape.heads, size).unbind(1)
    for head, (query, key, value, output) in enumerate(zip(*heads, outputs, strict=True)):
        if head < shape.heads // 2:
            for weights in (query, key, value, output):
                weights *= _RANDOM_SHARE
            strength = (_MATCH_SCORE * size**0.5 / len(still)) ** 0.5
            query[still, matched] += strength  # the current token, from the embedding
            key[still, width + matched] += strength  # an earlier one, from the state
            carried = torch.arange(-size * (head + 1), -size * head) % width
            value[torch.arange(size), carried] += 1
            output[carried, torch.arange(size)] += 1
        else:
            query *= (_OWN_SCORE / size**0.5) ** 0.5
            key.copy_(query)
            value[:, :width] *= 2**0.5
            value[:, width:] *= _RANDOM_SHARE
    return network
