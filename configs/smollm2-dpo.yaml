# Alignment of a small chat model on preferences (DPO). docs/finetuning.md goes from here to your own model and pairs.
extends: smollm2-chat
epochs: 1

data:
  format: preference
  seq_len: 512 # A row holds both sides of a pair.

optimizer:
  learning_rate: 1e-4 # For tens of thousands of real pairs, start from 1e-6, or with adapters from 1e-5.
