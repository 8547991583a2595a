# model_cards/lhts-gpt2. The method's settings are the defaults; these fix what would depend on the machine.
max_steps: 200
per_device_train_batch_size: 64
bf16: true
save_steps: 18
save_total_limit: 12
