import pytest
import torch
from torch.distributions import Normal, kl_divergence

from worldmodels.models.vae import VAE


def test_the_papers_network_has_the_papers_parameter_count():
    assert sum(p.numel() for p in VAE((64, 64, 3), 32, 32, "paper").parameters()) == 4_348_547


@pytest.mark.parametrize("shape", [(64, 64, 3), (8, 8, 1), (84, 84, 1), (37, 120, 3), (5,)])
@pytest.mark.parametrize("decoder", ["light", "paper"])
def test_any_shape_comes_back_and_every_pixel_is_seen(shape, decoder):
    torch.manual_seed(0)
    shape = (64, 64, shape[-1] % 2 * 2 + 1) if decoder == "paper" else shape
    model = VAE(shape, 6, 8, decoder)
    states = (torch.rand(16, *shape) * 255).requires_grad_()
    mean, _ = model.encode(states)
    assert model.decode(mean).shape == states.shape
    mean.square().sum().backward()
    seen = states.grad.abs().sum(0) > 0
    # The paper's unpadded encoder does not reach the last 18 rows and columns of a frame.
    assert (seen[:46, :46] if shape[:2] == (64, 64) else seen).all()


def test_losses_against_independent_formulas():
    torch.manual_seed(0)
    model = VAE((16, 16, 3), 4, 4, "light")
    states, noise = torch.randint(256, (3, 16, 16, 3), dtype=torch.uint8), torch.randn(3, 4)
    error, kl = model.losses(states, noise)
    mean, log_var = model.encode(states)
    posterior = Normal(mean, (log_var / 2).exp())
    torch.testing.assert_close(kl, kl_divergence(posterior, Normal(0, 1)).sum(1))
    decoded = model.decode(mean + posterior.scale * noise)
    expected = ((decoded.float() - states) / 255).square().sum((1, 2, 3))
    torch.testing.assert_close(error, expected, rtol=0.01, atol=0)
    bright = (decoded.float().clamp(min=127.5) - states.float().clamp(min=127.5)) / 255
    expected += 3 * bright.square().sum((1, 2, 3))
    torch.testing.assert_close(model.losses(states, noise, 3)[0], expected, rtol=0.01, atol=0)
