# The model that scripts/studies/run_tasks.py trains on word problems, without their answers.
# With one T, the worked examples that open every prompt are run once for a whole batch.
model: HuggingFaceTB/SmolLM2-360M-Instruct
sample_source: model
temperatures: [0.25]
horizon: 16
lora_rank: 8
learning_rate: 5.0e-4
max_new_tokens: 48
max_steps: 44
per_device_train_batch_size: 16
bf16: false
logging_steps: 2
save_steps: 8
save_total_limit: 1
elbo_steps: 0
