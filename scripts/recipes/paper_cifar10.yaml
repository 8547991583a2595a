# Appendix A of the paper, for `lhts train diffusion --config`. The batch is 128 in all: divide it by the devices.
model: google/ddpm-cifar10-32
dataset: uoft-cs/cifar10
long_horizon_temperature: 0.99  # the paper also trains 0.995 and 0.999
log_weight_clip: 0.5
elbo_timesteps: 1000
ema_decay: 0.9999
learning_rate: 2e-4
lr_scheduler_type: constant_with_warmup
warmup_steps: 5000
max_steps: 50000
max_grad_norm: 1
per_device_train_batch_size: 128
save_steps: 2500
