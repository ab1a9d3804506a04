# The sparse stage of the GLM-5 report (arXiv 2602.15763): 20 billion tokens, in sequences of 202,752.
extends: glm5-744b-muon
tokens: 2e10

model:
  index_topk: 2048 # As in the released model.

data:
  seq_len: 202752

# The report has 14 sequences a step. These fill 8 stages evenly.
batch:
  size: 16
  microbatches: 16

# All 64 devices of a stage share each sequence, and each layer's experts.
mesh:
  stage: 8
  data: 1
  context: 32
  tensor: 2
  expert: 64

pipeline:
  recompute: full

optimizer:
  learning_rate: 4e-5 # Where the report's pretraining ends. The rest of this schedule is ours.
  final_lr_fraction: 0.25
