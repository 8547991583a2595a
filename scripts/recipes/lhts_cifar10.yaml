# A run of `lhts train diffusion` that fits a CPU, for scripts/releases/train_cifar10.
limit: 1024
elbo_timesteps: 4
max_steps: 320
per_device_train_batch_size: 16
learning_rate: 5e-5
bf16: true
save_steps: 80
save_total_limit: 1
