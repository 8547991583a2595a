# The reference of scripts/studies/algorithm_1.py, for scripts/releases/pretrain_characters.py.
# It is small enough for one core to train at the paper's batch of 512.
model:
  model_type: llama
  hidden_size: 24
  intermediate_size: 48
  num_hidden_layers: 2
  num_attention_heads: 2
  max_position_embeddings: 17
training:
  output_dir: outputs/text8/tiny
  max_steps: 1000
  per_device_train_batch_size: 96
  learning_rate: 0.015
  warmup_steps: 30
  adam_beta2: 0.98
  weight_decay: 0.05
  logging_steps: 250
  save_strategy: "no"
