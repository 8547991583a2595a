# The reference of model_cards/lhts-text8, for scripts/releases/pretrain_characters.py.
model:
  model_type: llama
  hidden_size: 128
  intermediate_size: 320
  num_hidden_layers: 4
  num_attention_heads: 4
  max_position_embeddings: 128
training:
  output_dir: outputs/text8/base
  max_steps: 3000
  per_device_train_batch_size: 16
  learning_rate: 0.003
  warmup_steps: 100
  lr_scheduler_type: warmup_stable_decay
  lr_scheduler_kwargs: {num_decay_steps: 1200, decay_type: linear}
  adam_beta2: 0.98
  weight_decay: 0.05
  logging_steps: 100
  save_steps: 500
  save_total_limit: 1
