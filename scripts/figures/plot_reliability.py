"""The reliability plot of a small network that overfits scikit-learn's digits, before and after calibration."""

import sys

import torch
from sklearn.datasets import load_digits
from torch import nn

from lhts_hf.distributions import fit_calibration_temperature, reliability_plot

if __name__ == "__main__":
    torch.manual_seed(0)
    images, labels = (torch.tensor(values) for values in load_digits(return_X_y=True))
    images = images.float() / 16
    train, fit, test = torch.randperm(len(labels)).tensor_split([60, 600])
    network = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    optimizer = torch.optim.Adam(network.parameters(), 3e-2)
    for _ in range(300):
        optimizer.zero_grad()
        nn.functional.cross_entropy(network(images[train]), labels[train]).backward()
        optimizer.step()
    temperature = fit_calibration_temperature(network(images[fit]), labels[fit])
    figure = reliability_plot(network(images[test]), labels[test], temperature)
    figure.savefig(sys.argv[1] if len(sys.argv) > 1 else "reliability.png", dpi=90)
