"""The loss of the patch networks, with its gradient written out.

The frames are never painted, and one product with them serves both networks in each direction.
"""

from typing import Any

import torch
from torch import Tensor

_through_relu = torch.ops.aten.threshold_backward
BOTTLENECK = 2  # among the layers between the two that touch pixels, the one that gives z


class PatchLoss(torch.autograd.Function):
    """Summed squared error and KL, `[B]` each, for `patches` `[B, N, pixels]` times `unit`.

    `parameters` are the encoder's and then the decoder's. The last layer is linear, so with its
    features f: |f W + b - x|^2 = f . (f W W' + 2 b W' - 2 x W') + b . (b - 2 x) + |x|^2.
    """

    @staticmethod
    def forward(
        context: Any, patches: Tensor, unit: Tensor, noise: Tensor, *parameters: Tensor
    ) -> tuple[Tensor, Tensor]:
        lens, lens_bias, *between, paints, bias = parameters
        (count, places, _), pixels = patches.shape, patches.flatten(0, 1)
        both = torch.cat([lens * unit, paints.T * (-2 * unit)])
        shifts = torch.cat([lens_bias, 2 * bias @ paints])
        seen, cross = torch.addmm(shifts, pixels, both.T).chunk(2, 1)
        flow = [seen.relu().view(count, -1)]
        for depth, (weight, shift) in enumerate(zip(between[::2], between[1::2], strict=True)):
            output = torch.addmm(shift, flow[-1], weight.T)
            if depth == BOTTLENECK:
                mean, log_var = output.chunk(2, 1)
                spread, growth = (log_var / 2).exp() * noise, log_var.expm1()
                kl = (mean.square() + growth - log_var).sum(1) / 2
                flow.append(mean + spread)
            else:
                flow.append(output.relu_())

        overlap = flow[-1].view(count * places, -1) @ (paints.T @ paints)
        cross = overlap + cross
        sums = patches.sum(1) * unit
        error = torch.linalg.vecdot(flow[-1], cross.view(count, -1))
        error += (places * bias - 2 * sums) @ bias
        error += torch.linalg.vector_norm(patches, dim=2).square().sum(1) * unit**2
        slope = overlap.add_(cross).view(count, -1)
        context.flow, context.weights = flow, between[::2]
        context.save_for_backward(pixels, unit, sums, slope, mean, spread, growth, paints, bias)
        return error, kl

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, of_error: Tensor, of_kl: Tensor) -> tuple[Tensor | None, ...]:
        pixels, unit, sums, slope, mean, spread, growth, paints, bias = context.saved_tensors
        flow, of_kl = context.flow, of_kl[:, None]
        gradient = slope * of_error[:, None]
        between: list[Tensor] = []
        for depth, weight in reversed(list(enumerate(context.weights))):
            if depth == BOTTLENECK:
                of_log_var = (gradient * spread + of_kl * growth) / 2
                gradient = torch.cat([gradient + of_kl * mean, of_log_var], 1)
            else:
                gradient = _through_relu(gradient, flow[depth + 1], 0)
            between[:0] = gradient.T @ flow[depth], gradient.sum(0)
            gradient = gradient @ weight

        features = flow[-1].view(len(pixels), -1)
        weighted = (flow[-1] * (2 * of_error[:, None])).view_as(features)
        both = torch.cat([_through_relu(gradient, flow[0], 0).view_as(features), weighted], 1)
        of_lens, matched = (both.T @ pixels * unit).chunk(2)
        of_lens_bias, total = both.sum(0).chunk(2)
        of_paints = paints @ (features.T @ weighted) + torch.outer(bias, total) - matched.T
        of_bias = paints @ total + 2 * of_error @ (len(pixels) // len(sums) * bias - sums)
        return None, None, None, of_lens, of_lens_bias, *between, of_paints, of_bias
