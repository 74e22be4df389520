"""The loss of V and M, where they learn together with the critic. docs/method.md has it too."""

from contextlib import nullcontext

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from worldmodels.config.model_sections import RnnTraining
from worldmodels.dreams.dream import Starts
from worldmodels.models.change_lstm import ChangeLstm
from worldmodels.models.memory import Expectation, Memory, Mixture, features_of
from worldmodels.models.memory_loss import Batch, masked_mean
from worldmodels.models.precision import mixed_precision
from worldmodels.models.vision import Vision
from worldmodels.training.experience import RealSteps
from worldmodels.training.loss_term import own_loss

CONSISTENCY = 1.0
SPREAD_WEIGHT = 0.05
LEAST_STD = 0.5  # of each learned number in z
LEAST_UNIT = 0.01  # of a squared error
DECORRELATION = 0.02


class JointLoss(nn.Module):
    """The reader of `LearnedLatents`."""

    _learned: Tensor  # [Z]
    _learned_places: Tensor

    def __init__(self, settings: RnnTraining, vision: Vision, memory: Memory) -> None:
        super().__init__()
        self._settings = settings
        self._vision = vision
        self._memory = memory
        learned = vision.learned_entries()
        self.register_buffer("_learned", learned.to(memory.device))
        self.register_buffer("_learned_places", learned.nonzero()[:, 0].to(memory.device))

    def forward(
        self, starts: Tensor, beyond: Tensor, shown: Tensor, shown_z: Tensor, *others: Tensor
    ) -> RealSteps:
        """`starts` are places among all the windows' steps. The decoder learns the `shown` frames
        from their z. The `others` are a `Batch`, and then what V has prepared of its first windows.
        """
        memory = self._memory
        steps = Batch(*others[: len(Batch._fields)])
        assert steps.state is not None
        with mixed_precision(memory.device):
            encoded = self._vision.encode_prepared(*others[len(Batch._fields) :])
            decoder_loss = self._vision.decoder_error(shown_z, shown).mean() if len(shown) else 0
        fresh = encoded.unflatten(0, (-1, steps.z.shape[1]))
        z = torch.cat([fresh, steps.z[len(fresh) :]])
        # Another kind might give its rewards in bfloat16, which rounds 100.2 to 100.
        with mixed_precision(memory.device) if isinstance(memory, ChangeLstm) else nullcontext():
            states, expected = memory.watch(steps.state, z[:, :-1], steps.actions)
            loss = self._model_loss(steps._replace(z=z), expected) + decoder_loss
            collapse = _collapse(encoded.index_select(1, self._learned_places))
        loss = loss + collapse * (len(fresh) / len(z))
        loss = loss + own_loss(self._settings, memory, steps._replace(z=z))
        features = features_of(memory, z.flatten(0, 1), states.flatten(0, 1))
        predicted = features_of(
            memory, expected.z.average().flatten(0, 1), states[:, 1:].flatten(0, 1)
        )
        every = Starts(z.detach()[:, :-1].flatten(0, 1), states.detach()[:, :-1].flatten(0, 1))
        return RealSteps(
            steps,
            features.unflatten(0, z.shape[:2]),
            every.take(starts),
            states.detach(),
            predicted.unflatten(0, steps.mask.shape),
            beyond,
            loss,
        )

    def _model_loss(self, steps: Batch, expected: Expectation) -> Tensor:
        """V gets no gradient as the target, or it would make z easy to predict by emptying it."""
        settings = self._settings
        following = steps.z[:, 1:].detach()
        predicted = expected.z.average()
        # The gradient passes through the unit, so that shrinking a number gains nothing.
        unit = torch.where(self._learned, steps.z.flatten(0, 1).var(0), 1.0) + LEAST_UNIT
        missed = ((predicted - following).square() / unit).mean(-1)
        # The likelihood only sets the spread: its gradient would grow as z got easier.
        logits, mean, log_std = expected.z
        nll = -Mixture(logits, mean.detach(), log_std).log_prob(following).mean(-1)
        # The real next frame would give the reward away, by its score.
        reward, end_logit = expected.reward_loss(predicted, steps.rewards, self._memory.reward_std)
        ended = binary_cross_entropy_with_logits(
            end_logit.float(), steps.terminated.float(), reduction="none"
        )
        outcomes = settings.reward_weight * reward + settings.termination_weight * ended
        latents = masked_mean(CONSISTENCY * missed + SPREAD_WEIGHT * nll, steps.next_mask)
        return latents + masked_mean(outcomes, steps.mask)


def _collapse(z: Tensor) -> Tensor:
    """The cost of numbers that hardly vary, or vary together (VICReg: Bardes et al. 2022)."""
    centred = z - z.mean(0)
    covariance = (centred.T @ centred).float() / len(z)
    variance = covariance.diagonal()
    shared = covariance.square().sum(1) - variance.square()
    return ((LEAST_STD - (variance + 1e-4).sqrt()).relu() + DECORRELATION * shared).mean()
