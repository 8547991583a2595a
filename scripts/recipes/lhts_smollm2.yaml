# model_cards/lhts-smollm2-135m-instruct. Give the prompts as --dataset, or run scripts/releases/train_lhts_smollm2.
model: HuggingFaceTB/SmolLM2-135M-Instruct
start_token_id: 1  # <|im_start|>, which its chats begin with
sample_source: siblings
neutral_repeats: 0  # Aim at the target that is measured. docs/results/training.md checks for loops.
max_new_tokens: 32
max_steps: 460
per_device_train_batch_size: 16
warmup_steps: 4
bf16: true
save_steps: 20
save_total_limit: 24
elbo_steps: 0
