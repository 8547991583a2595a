# model_cards/lhts-gpt2-paper: GPT-2 with the paper's estimator and no myopic skip, which reads T through its prefix alone.
# scripts/releases/train_lhts_gpt2_paper runs this.
model: openai-community/gpt2
myopic_skip: false
start_token_id: 50256  # The prefix is a token of its own.
estimator: paper
sample_source: reference
length_policy: exact
temperatures: [0.9, 1.1]
horizon: 8
log_weight_clip: 3
# A small adapter that is the same at every T stands in for the paper's full finetune.
scaled_adapter: false
lora_rank: 2
lora_target_modules: [c_attn, attn.c_proj]
learning_rate: 7.0e-4
prefix_learning_rate: 0.05
max_new_tokens: 40
max_steps: 400
per_device_train_batch_size: 48
bf16: true
save_steps: 50
save_total_limit: 2
elbo_steps: 0
