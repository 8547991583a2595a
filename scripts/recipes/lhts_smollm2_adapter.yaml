# The later stages of model_cards/lhts-smollm2-135m-instruct: see scripts/releases/train_lhts_smollm2.
sample_source: model
lookahead_rank: 0  # drop the term, so that the result is a plain adapter
neutral_repeats: 0  # aim at the target that is measured. docs/results/training.md checks for loops.
max_new_tokens: 32
per_device_train_batch_size: 16
samples_per_prompt: 3
warmup_steps: 2
bf16: true
logging_steps: 2
save_steps: 3
save_total_limit: 2
elbo_steps: 0
