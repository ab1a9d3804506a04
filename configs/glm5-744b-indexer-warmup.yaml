# Teaches the indexers to imitate dense attention, while the rest of the model stands still.
extends: glm5-744b-long
steps: 1000

optimizer:
  name: adamw
  learning_rate: 5e-3
  warmup_steps: 0
  final_lr_fraction: 0.01
  weight_decay: 0.01
  adam_b2: 0.999
  frozen:
    "*/indexer/*": false
    "*": true

loss:
  dense_attention: true
  expert_bias_rate: 0
  mtp_depths: 1
