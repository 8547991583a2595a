# The paper's estimator and model on the reference of model_cards/lhts-text8. Pass text8's train.txt as --dataset.
model: outputs/text8/base
lora_rank: 0
myopic_skip: false
estimator: paper
temperature_range: [0.9, 1.1]
horizon: 25
log_weight_clip: 3
length_policy: exact
learning_rate: 5e-4
weight_decay: 0.001
max_grad_norm: 0.25
max_steps: 150
per_device_train_batch_size: 64
bf16: false
