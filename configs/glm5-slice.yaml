# GLM-5's layers at full width, few enough for one H100. docs/accelerators.md has its figures.
extends: glm5-744b-muon

model:
  vocab_size: 32768
  pad_token_id: null
  num_hidden_layers: 3
  first_k_dense_replace: 1
  n_routed_experts: 16

data:
  path: python:stdlib # This is a demonstration, on the running Python's own sources.

batch:
  size: 8
  microbatches: 4

mesh:
  stage: 1
  data: 1
  tensor: 1
  expert: 1

pipeline:
  chunks_per_stage: 1
  recompute: selective

loss:
  mtp_depths: 1
  mtp_input: before_norm # As its figures were measured.
