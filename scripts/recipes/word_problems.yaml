# The model that scripts/studies/run_tasks.py trains on word problems, without their answers.
model: HuggingFaceTB/SmolLM2-360M-Instruct
sample_source: model
temperature_range: [0.25, 0.5]
horizon: 16
lora_rank: 8
learning_rate: 5.0e-4
max_new_tokens: 48
max_steps: 72
per_device_train_batch_size: 16
bf16: true
logging_steps: 2
save_steps: 6
elbo_steps: 0
