# Fine-tunes a small Llama model. docs/finetuning.md goes from here to your own model and text.
steps: 20

model:
  pretrained: HuggingFaceTB/SmolLM2-135M

data:
  seq_len: 256

batch:
  size: 4
  microbatches: 4

mesh:
  stage: auto

optimizer:
  learning_rate: 2e-4
  warmup_steps: 3
  weight_decay: 0
  layer_decay: 0.95 # Each layer's ratio is this times that of the layer above.
  lr_ratio:
    "embed/*": 0.5

eval:
  every: 100
  batches: 4

checkpoint:
  every: 100
  keep: 2
