# The second stage of model_cards/lhts-smollm2-135m-instruct. Give the first as --model, and the prompts as --dataset.
sample_source: model
lookahead_rank: 0  # drop the term, so that the result is a plain adapter
neutral_repeats: 0  # aim at the target that is measured. docs/results/training.md checks for loops.
max_new_tokens: 32
per_device_train_batch_size: 16
samples_per_prompt: 3
learning_rate: 7.5e-4
max_steps: 56
warmup_steps: 2
lr_scheduler_type: warmup_stable_decay
lr_scheduler_kwargs: {num_decay_steps: 22}
seed: 43
bf16: true
logging_steps: 2
save_steps: 3
save_total_limit: 40
elbo_steps: 0
