# What scripts/studies/word_problems.py trains on a file of pools.
model: HuggingFaceTB/SmolLM2-360M-Instruct
lora_rank: 8
learning_rate: 3.0e-4
num_train_epochs: 1
warmup_steps: 1
logging_steps: 4
save_steps: 4
save_total_limit: 1
elbo_steps: 0
