"""A DDPM of 8 x 8 images and a classifier of them, trained from scratch for diffusion_frontier.py.

The images are crops of CIFAR-10 at half its size. Crops of one picture are never on both sides of the split.
"""

from pathlib import Path
from typing import Any, NamedTuple

import datasets
import numpy as np
import torch
from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel
from diffusers.training_utils import EMAModel
from torch import Tensor, nn
from tqdm.auto import trange

from lhts_hf.paper.diffusion.process import Process, as_pixels, predict

SIZE = 8
HELD_OUT = 1000
TIMESTEPS = 200
BATCH = 1024


class Pictures(NamedTuple):
    images: Tensor  # uint8, (pictures, 3, 16, 16)
    labels: Tensor


def load_pictures(path: Path) -> tuple[Pictures, Pictures]:
    """The pictures to train on, and the held-out ones."""
    data = datasets.Dataset.from_parquet(str(path))[:]
    images = torch.from_numpy(np.stack([np.asarray(image.reduce(2)) for image in data["img"]])).permute(0, 3, 1, 2)
    labels = torch.tensor(data["label"])
    return Pictures(images[HELD_OUT:], labels[HELD_OUT:]), Pictures(images[:HELD_OUT], labels[:HELD_OUT])


def random_crops(images: Tensor) -> Tensor:
    """One crop of each image, mirrored half of the time."""
    rows = torch.arange(len(images), device=images.device)
    top, left = torch.randint(images.shape[-1] - SIZE + 1, (2, len(images)), device=images.device)
    crops = images.unfold(2, SIZE, 1).unfold(3, SIZE, 1)[rows, :, top, left]
    return torch.where(torch.rand(len(images), 1, 1, 1, device=images.device) < 0.5, crops.flip(-1), crops)


def train_ddpm(pictures: Pictures, steps: int, device: torch.device, folder: Path) -> None:
    """Train at a constant rate, and save the weights' moving average every 500 steps."""
    blocks: Any = {"down_block_types": ("DownBlock2D",) * 2, "up_block_types": ("UpBlock2D",) * 2}
    unet = UNet2DModel(SIZE, block_out_channels=(64, 96), layers_per_block=1, add_attention=False, **blocks)
    nn.Module.to(unet, device)
    scheduler = DDPMScheduler(TIMESTEPS, beta_end=0.12, beta_schedule="scaled_linear", variance_type="fixed_large")
    signal = Process(scheduler).signal.float().to(device)[:, None, None, None]
    weights = list(unet.parameters())
    optimizer = torch.optim.AdamW(weights, 1e-3, betas=(0.9, 0.99), fused=True)
    warm_up = torch.optim.lr_scheduler.LinearLR(optimizer, 0.01, total_iters=100)
    average = EMAModel(weights, decay=0.998, foreach=True)
    images = pictures.images.to(device)
    for step in trange(1, steps + 1, desc="DDPM", mininterval=10):
        pixels = as_pixels(random_crops(images[torch.randint(len(images), (BATCH,), device=device)]))
        timesteps = torch.randint(TIMESTEPS, (BATCH,), device=device)
        noise = torch.randn_like(pixels)
        noisy = signal[timesteps].sqrt() * pixels + (1 - signal[timesteps]).sqrt() * noise
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            output = predict(unet, noisy, timesteps)
        nn.functional.mse_loss(output, noise).backward()
        nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        warm_up.step()
        optimizer.zero_grad()
        average.step(weights)
        if step % 500 == 0 or step == steps:
            average.store(weights)
            average.copy_to(weights)
            DDPMPipeline(unet, scheduler).save_pretrained(folder)
            average.restore(weights)


def new_classifier() -> nn.Sequential:
    """All but its last layer give an image's features."""
    layers: list[nn.Module] = []
    for inputs, outputs, stride in ((3, 32, 1), (32, 64, 2), (64, 64, 1)):
        layers += [nn.Conv2d(inputs, outputs, 3, stride, 1), nn.BatchNorm2d(outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))


def train_classifier(pictures: Pictures, steps: int, device: torch.device) -> nn.Sequential:
    classifier = new_classifier().to(device)
    optimizer = torch.optim.AdamW(classifier.parameters(), 2e-3, weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, steps)
    images, labels = (part.to(device) for part in pictures)
    for _ in range(steps):
        rows = torch.randint(len(images), (BATCH // 2,), device=device)
        nn.functional.cross_entropy(classifier(as_pixels(random_crops(images[rows]))), labels[rows]).backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    return classifier.eval()
