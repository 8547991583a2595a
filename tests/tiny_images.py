"""A tiny random DDPM, some images, and a trainer for them."""

import numpy as np
import torch
from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel
from PIL import Image

import lhts_hf


def pipeline(seed=0, size=8, **scheduler):
    torch.manual_seed(seed)
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "mid_block_type": None}
    unet = UNet2DModel(sample_size=size, block_out_channels=[4], layers_per_block=1, norm_num_groups=2, **blocks)
    return DDPMPipeline(unet, DDPMScheduler(num_train_timesteps=20, beta_start=0.01, beta_end=0.5, **scheduler))


def images(count=8, size=8):
    rng = np.random.default_rng(0)
    return [Image.fromarray(rng.integers(0, 30 * (1 + i % 8), (size, size, 3), np.uint8)) for i in range(count)]


def trainer(folder, model=None, data=None, callbacks=None, **settings):
    defaults = {"max_steps": 4, "per_device_train_batch_size": 4, "learning_rate": 1e-2, "elbo_timesteps": 4}
    defaults |= {"use_cpu": True, "save_strategy": "no", "disable_tqdm": True, "long_horizon_temperature": 0.9999}
    args = lhts_hf.LHTSDiffusionTrainingArguments(str(folder), **{**defaults, **settings})
    return lhts_hf.LHTSDiffusionTrainer(model or pipeline(), args, data or images(), callbacks=callbacks)


def trained_weights(folder, batch_size, accumulation):
    steps = {"per_device_train_batch_size": batch_size, "gradient_accumulation_steps": accumulation}
    run = trainer(folder, optim="sgd", learning_rate=0.1, max_steps=3, **steps)
    run.train()
    return dict(run.model.state_dict()), run._weights
