# model_cards/lhts-smollm2-135m-instruct. Rank 4 keeps the weights under 10 MB.
model: HuggingFaceTB/SmolLM2-135M-Instruct
dataset: outputs/chat_training_prompts.jsonl
lora_rank: 4
temperature_range: [0.5, 1.0]
max_new_tokens: 64
max_steps: 180
per_device_train_batch_size: 16
bf16: true
logging_steps: 5
save_steps: 10
