# GPT-2 with the paper's estimator and no myopic skip, which reads T through its prefix alone.
# scripts/studies/train_lhts_gpt2_paper runs this.
model: openai-community/gpt2
myopic_skip: false
start_token_id: 50256  # The prefix is a token of its own.
estimator: paper
sample_source: reference
length_policy: exact
temperature_range: [0.9, 1.1]
horizon: 8
log_weight_clip: 3
prefix_learning_rate: 0.03
# Only the prefix is trained. The adapter stays at zero, and lets the checkpoint refer to GPT-2 instead of holding it.
learning_rate: 0
lora_rank: 1
lora_target_modules: [h.0.attn.c_attn]
lookahead_rank: 0
max_new_tokens: 48
max_steps: 100
per_device_train_batch_size: 32
bf16: true
save_steps: 20
save_total_limit: 2
elbo_steps: 0
