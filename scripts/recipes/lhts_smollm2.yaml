# model_cards/lhts-smollm2-135m-instruct. Give the prompts as --dataset.
model: HuggingFaceTB/SmolLM2-135M-Instruct
sample_source: model
neutral_repeats: 0  # aim at the target that is measured. docs/results/training.md checks for loops.
max_new_tokens: 32
max_steps: 200
warmup_steps: 3
lr_scheduler_type: warmup_stable_decay
lr_scheduler_kwargs: {num_decay_steps: 60}
bf16: true
logging_steps: 2
save_steps: 4
save_total_limit: 60
elbo_steps: 0
