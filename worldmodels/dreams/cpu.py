"""`imagine` for the MDN-LSTM on a CPU: the same numbers, in fewer passes over memory.

Everything is held as `[features, dreams]`, so that each gate is one contiguous block. NumPy does
the products, since its BLAS is as fast as torch's on Intel and faster on AMD, and the arithmetic,
since a call costs it less. torch has the faster sigmoid and exponential.

tanh(x) = 2 (sigmoid(2x) - 1/2), so one sigmoid serves all gates. The factors are in the weights,
and the buffers hold h / 2 and c / 2.
"""

import math

import numpy as np
import torch
from torch import nn

from worldmodels.dreams.dream import DreamNoise, Policy, Starts, Trajectory
from worldmodels.models.mdn_rnn import END_PRIOR, MIN_LOG_STD, MdnLstm

LOG2_E = math.log2(math.e)


@torch.no_grad()
def imagine_fused(memory: MdnLstm, policy: Policy, starts: Starts, noise: DreamNoise) -> Trajectory:
    """Blends the mixture, and passes no gradient."""
    count, horizon, size = noise.normal.shape
    hidden = memory.hidden_units
    gates, heads, outcome = _fused_weights(memory)
    layers = [_with_bias(layer) for layer in list(memory.dense)[::2]]
    skip = memory.skip.detach().numpy()[:, None]
    normal = noise.normal.permute(1, 2, 0).contiguous().numpy() * math.sqrt(noise.temperature)

    # Rows of x: z, the action, the dense layers' output, h / 2, and ones for the biases.
    x = np.ones((gates.shape[1], count), np.float32)
    z = x[:size]
    half_h = x[-hidden - 1 : -1]
    z[:] = starts.z.T.numpy()
    half_h[:], half_c = np.split(starts.state.T.contiguous().numpy() / 2, 2)
    opened = np.empty((4 * hidden, count), np.float32)
    predicted = np.ones((len(heads) + 1, count), np.float32)
    mixture, beneath_outcome = np.split(predicted, [memory.latent_head.out_features])
    latents = np.empty((horizon, size, count), np.float32)
    outcomes = np.empty((horizon, 2, count), np.float32)
    for t in range(horizon):
        action = policy(t, torch.from_numpy(np.concatenate([z, 2 * half_h])).T)
        x[size : memory.n_inputs] = memory.codec.features(action).T.numpy()
        dense = x[: memory.n_inputs]
        for layer in layers:
            dense = np.maximum(layer[:, :-1] @ dense + layer[:, -1:], 0)
        if layers:
            x[memory.n_inputs : -hidden - 1] = dense

        torch.from_numpy(np.matmul(gates, x, out=opened)).sigmoid_()
        write, keep, new, show = opened.reshape(4, hidden, -1)
        new -= 0.5
        new *= write
        half_c *= keep
        half_c += new
        torch.from_numpy(np.multiply(half_c, 4, out=new)).sigmoid_()
        new -= 0.5
        np.multiply(new, show, out=half_h)

        np.matmul(heads, x[-hidden - 1 :], out=predicted[:-1])
        torch.from_numpy(beneath_outcome).relu_()
        np.matmul(outcome, beneath_outcome, out=outcomes[t])
        z *= skip
        z += (
            _blend(mixture.reshape(3, -1, size, count), normal[t]) if memory.stochastic else mixture
        )
        latents[t] = z
    dreamt = torch.from_numpy(latents).permute(2, 0, 1)
    reward, end_logit = torch.from_numpy(outcomes).permute(1, 2, 0)
    state = torch.from_numpy(2 * np.concatenate([half_h, half_c])).T
    return Trajectory(dreamt, reward, end_logit.sigmoid(), Starts(dreamt[:, -1], state))


def _blend(mixture: np.ndarray, normal: np.ndarray) -> np.ndarray:
    """The change of z. `mixture` is `[3, K, Z, dreams]`, and is overwritten."""
    weights, change, std = mixture  # the first and last are still logarithms, to base 2
    weights -= weights.max(0)
    torch.from_numpy(weights).exp2_()
    if normal.any():
        torch.from_numpy(std).clamp_(min=LOG2_E * MIN_LOG_STD).exp2_()
        std *= normal
        change += std
    change *= weights
    return change.sum(0) / weights.sum(0)


def _fused_weights(memory: MdnLstm) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Of the gates, of the two layers on h, and of the outcome. Each last column is the bias."""
    from_input, from_h, bias, other_bias = memory.lstm.parameters()
    gates = torch.cat([from_input, 2 * from_h, (bias + other_bias)[:, None]], 1)
    gates.unflatten(0, (4, -1))[2] *= 2
    latent = _with_bias(memory.latent_head)
    if memory.stochastic:
        logits, _, log_std = np.split(latent, 3)
        logits *= LOG2_E
        log_std *= LOG2_E
    heads = np.concatenate([latent, _with_bias(memory.outcome_head[0])])
    heads[:, :-1] *= 2
    outcome = _with_bias(memory.outcome_head[2])
    outcome[0] *= float(memory.reward_std)
    outcome[:, -1] += [float(memory.reward_mean), END_PRIOR]
    return gates.numpy(), heads, outcome


def _with_bias(layer: nn.Module) -> np.ndarray:
    weight, bias = layer.parameters()
    return torch.cat([weight, bias[:, None]], 1).numpy()
