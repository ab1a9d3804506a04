# Instruction tuning (SFT) of a small chat model. docs/finetuning.md goes from here to your own model and chats.
epochs: 2

model:
  pretrained: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  format: chat
  seq_len: 512

batch:
  size: 2
  microbatches: 2

optimizer:
  learning_rate: 1e-3 # For a model of a billion parameters or more, start from 1e-4.
  schedule: linear
  warmup_steps: 2
  final_lr_fraction: 0.1
  weight_decay: 0

eval:
  every: 100
  batches: 4

checkpoint:
  every: 100
  keep: 2
