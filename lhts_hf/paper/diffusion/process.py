"""The Gaussian chain of a DDPM, and the terms of its ELBO (Eq. 8 of the paper), in nats for a whole image.

Pixels lie in [-1, 1] on 256 levels. Timestep 0 is the decoder, and each later one is a KL between two Gaussians.
"""

import torch
from diffusers import DDPMScheduler
from torch import Tensor
from torch.special import log_ndtr

_HALF_LEVEL = 1 / 255


def as_pixels(images: Tensor) -> Tensor:
    return images.float() / 127.5 - 1


def as_levels(pixels: Tensor) -> Tensor:
    return ((pixels + 1) * 127.5).round().clamp(0, 255).to(torch.uint8)


def predict(unet: torch.nn.Module, noisy: Tensor, timesteps: Tensor) -> Tensor:
    """The network's output in float32. Its convolutions are quicker with the channels last in memory."""
    return unet(noisy.contiguous(memory_format=torch.channels_last), timesteps).sample.float()


def level_log_probs(pixels: Tensor, mean: Tensor, std: float) -> Tensor:
    """The log of a Gaussian's mass on each pixel's level. The two outer levels take the tails."""
    lower = ((pixels - _HALF_LEVEL - mean) / std).masked_fill(pixels < _HALF_LEVEL - 1, -torch.inf)
    upper = ((pixels + _HALF_LEVEL - mean) / std).masked_fill(pixels > 1 - _HALF_LEVEL, torch.inf)
    mirror = lower > 0  # the left tail keeps its digits
    small = log_ndtr(torch.where(mirror, -upper, lower))
    large = log_ndtr(torch.where(mirror, -lower, upper))
    return large + torch.log(-torch.expm1(small - large))


class Process:
    """A scheduler's noise levels, with the noising and the costs that follow from them."""

    def __init__(self, scheduler: DDPMScheduler) -> None:
        self.config = scheduler.config
        betas = scheduler.betas.double().cpu()
        self.signal = (1 - betas).cumprod(0)  # the share of the image's variance that is left at each timestep
        before = torch.cat([torch.ones_like(betas[:1]), self.signal[:-1]])
        posterior = betas * (1 - before) / (1 - self.signal)
        variance = betas if self.config.variance_type.startswith("fixed_large") else posterior
        # The posterior of timestep 0 has no width. As in Ho et al. (2020), the decoder takes that of timestep 1.
        self.decoder_std = float(posterior[1].sqrt())
        # The KL of a timestep is its scale times the squared error in the image, and a part that no image changes.
        self.scales = before * (betas / (1 - self.signal)) ** 2 / (2 * variance)
        ratios = (posterior / variance)[1:]
        self.mismatch = float((ratios - 1 - ratios.log()).sum() / 2)

    def __len__(self) -> int:
        return len(self.signal)

    def _mix(self, timesteps: Tensor, like: Tensor) -> tuple[Tensor, Tensor]:
        signal = self.signal[timesteps.cpu()].view(-1, 1, 1, 1)
        return signal.sqrt().to(like), (1 - signal).sqrt().to(like)

    def add_noise(self, pixels: Tensor, noise: Tensor, timesteps: Tensor) -> Tensor:
        kept, added = self._mix(timesteps, pixels)
        return kept * pixels + added * noise

    def target(self, pixels: Tensor, noise: Tensor, timesteps: Tensor) -> Tensor:
        """What the network is trained to predict."""
        kept, added = self._mix(timesteps, pixels)
        kinds = {"epsilon": noise, "sample": pixels, "v_prediction": kept * noise - added * pixels}
        return kinds[self.config.prediction_type]

    def term(self, pixels: Tensor, noisy: Tensor, output: Tensor, timestep: int) -> Tensor:
        """The part of a timestep's cost that depends on the network's `output`, for each image."""
        pixels = pixels.cpu().double()
        noisy = noisy.cpu().double()
        guess = output.cpu().double()
        kept, added = self._mix(torch.tensor([timestep]), pixels)
        if self.config.prediction_type == "epsilon":
            guess = (noisy - added * guess) / kept
        elif self.config.prediction_type == "v_prediction":
            guess = kept * noisy - added * guess
        if self.config.clip_sample:
            guess = guess.clamp(-self.config.clip_sample_range, self.config.clip_sample_range)
        if timestep == 0:
            return -level_log_probs(pixels, guess, self.decoder_std).flatten(1).sum(1)
        return self.scales[timestep] * (pixels - guess).square().flatten(1).sum(1)

    def fixed_cost(self, pixels: Tensor) -> Tensor:
        """The part of each image's cost that needs no network: the KL from the prior, and a mismatch in variance."""
        last = self.signal[-1]
        prior = (last * (pixels.cpu().double().square() - 1) - torch.log1p(-last)) / 2
        return (prior + self.mismatch).flatten(1).sum(1)

    def draw_timesteps(self, count: int, uniform: float) -> dict[int, float]:
        """At most `count` timesteps, with factors that make the sum of their terms unbiased for the sum of all.

        The decoder is always among them. The rest are evenly spaced in the cumulative sum of a guess at each term's
        size, in which the squared error of a natural image falls as (1 + signal-to-noise ratio)^(-3/4).
        """
        if count >= len(self):
            return dict.fromkeys(range(len(self)), 1.0)
        sizes = (self.scales * (1 - self.signal) ** 0.75)[1:]
        expected = sizes * (count - 1) / sizes.sum()
        points = torch.arange(count - 1, dtype=torch.float64) + uniform
        chosen, times = torch.searchsorted(expected.cumsum(0)[:-1], points, right=True).unique(return_counts=True)
        return {0: 1.0, **dict(zip((chosen + 1).tolist(), (times / expected[chosen]).tolist(), strict=True))}
