"""A flow and a VAE in two dimensions at T = 0.5: `fit_tempered` beside the best shrinking of the prior's variance.

Densities, the target and the KL to it all come from quadrature.
"""

import copy
import sys
from collections.abc import Callable
from typing import Any

import torch
import zuko
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.distributions import Categorical, Independent, MixtureSameFamily, Normal

from lhts_hf.distributions import fit_tempered

T = 0.5
PRIOR_VARIANCES = (0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0)
AXIS = torch.linspace(-4, 4, 81)
GRID = torch.cartesian_prod(AXIS, AXIS)
# The mode on the left is light and narrow, so it holds the highest density.
_MODES = Normal(torch.tensor([[-1.6, 0.0], [1.0, 1.2], [1.0, -1.2]]), torch.tensor([[0.25], [0.55], [0.45]]))
DATA = MixtureSameFamily(Categorical(torch.tensor([0.25, 0.55, 0.2])), Independent(_MODES, 1))


def _network(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, 32), nn.SiLU(), nn.Linear(32, 32), nn.SiLU(), nn.Linear(32, outputs))


def _gaussian(values: Tensor) -> Independent:
    mean, scale = values.chunk(2, -1)
    return Independent(Normal(mean, nn.functional.softplus(scale) + 0.01), 1)


class VAE(nn.Module):
    """One latent dimension, so that its exact density is a short sum."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder = _network(2, 2)
        self.decoder = _network(1, 4)

    def sample(self, shape: tuple[int, ...]) -> Tensor:
        return _gaussian(self.decoder(torch.randn(*shape, 1))).sample()

    def elbo(self, points: Tensor) -> Tensor:
        """The importance-weighted bound, which is tighter and less noisy than that of one draw."""
        posterior = _gaussian(self.encoder(points))
        latents = posterior.rsample((8,))
        joint = _gaussian(self.decoder(latents)).log_prob(points) + Normal(0, 1).log_prob(latents[..., 0])
        return (joint - posterior.log_prob(latents)).logsumexp(0) - torch.tensor(8).log()


def vae_density(vae: Any, prior_variance: float = 1) -> Tensor:
    latents = torch.linspace(-5, 5, 401)
    prior = (-(latents**2) / (2 * prior_variance)).log_softmax(0)
    return (_gaussian(vae.decoder(latents[:, None])).log_prob(GRID[:, None]) + prior).logsumexp(1)


def flow_density(flow: Any, prior_variance: float = 1) -> Tensor:
    latents, log_jacobian = flow().transform.call_and_ladj(GRID)
    return Normal(0, prior_variance**0.5).log_prob(latents).sum(1) + log_jacobian


MODELS: dict[str, tuple[Callable[[], nn.Module], Callable[..., Tensor]]] = {
    "flow": (lambda: zuko.flows.NSF(2, transforms=2, hidden_features=(32, 32)), flow_density),
    "VAE": (VAE, vae_density),
}


def divergence(target: Tensor, log_density: Tensor) -> float:
    """KL(target || density). The target is normalised on the grid, and the density is taken as it is."""
    log_masses = target.log_softmax(0)
    return float(log_masses.exp() @ (log_masses - log_density - 2 * (AXIS[1] - AXIS[0]).log()))


def compare(name: str, steps: int) -> dict[str, Tensor]:
    """Log densities on the grid: p, the target, the best prior variance, and LHTS."""
    build, density = MODELS[name]
    base = fit_tempered(build(), DATA, temperature=1, steps=steps, learning_rate=1e-2)  # plain maximum likelihood
    tempered = fit_tempered(copy.deepcopy(base), temperature=T, steps=steps, learning_rate=5e-3)
    with torch.no_grad():
        target = (density(base) / T).log_softmax(0) - 2 * (AXIS[1] - AXIS[0]).log()
        best = min(PRIOR_VARIANCES, key=lambda variance: divergence(target, density(base, variance)))
        shrunk = {f"prior variance {best:g}": density(base, best)}
        return {"p": density(base), "target": target, **shrunk, "LHTS": density(tempered)}


def main() -> None:
    figure = Figure(figsize=(9, 5), layout="constrained")
    for row, name in zip(figure.subplots(2, 4), MODELS, strict=True):
        runs = []
        for seed in range(3):
            torch.manual_seed(seed)
            runs.append(compare(name, 1000))
            print(name, {key: round(divergence(runs[-1]["target"], value), 4) for key, value in runs[-1].items()})
        for axes, (title, values) in zip(row, runs[0].items(), strict=True):
            picture = values.exp().sqrt().view(len(AXIS), -1).T[10:-10, 10:-10]
            axes.imshow(picture, "magma", origin="lower", vmin=0, vmax=float(runs[0]["target"].max().exp().sqrt()))
            distance = "" if title == "target" else f"\nKL {divergence(runs[0]['target'], values):.3f}"
            axes.set(title=f"{name}: {title}{distance}", xticks=[], yticks=[])
    figure.savefig(sys.argv[1] if len(sys.argv) > 1 else "densities.png", dpi=90)


if __name__ == "__main__":
    main()
