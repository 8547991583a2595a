# The character model of the paper's Appendix A, for scripts/releases/pretrain_characters.py. It has never been run at this size.
# The paper gives no context length and names no architecture: 256 and GPT-2 are our choices.
model:
  model_type: gpt2
  n_embd: 768
  n_inner: 3072
  n_layer: 12
  n_head: 12
  n_positions: 256
training:
  output_dir: outputs/paper-text8/base
  num_train_epochs: 200
  per_device_train_batch_size: 64
  gradient_accumulation_steps: 8  # a batch of 512 on one device
  learning_rate: 0.0005
  weight_decay: 0.001
  max_grad_norm: 0.25
  save_strategy: epoch
  save_total_limit: 2
