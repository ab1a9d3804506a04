# All of GLM-5, small enough for two CPU cores.
steps: 200

model:
  vocab_size: 256
  hidden_size: 96
  num_hidden_layers: 4
  first_k_dense_replace: 1
  intermediate_size: 192
  num_attention_heads: 4
  q_lora_rank: 48
  kv_lora_rank: 32
  qk_nope_head_dim: 16
  qk_rope_head_dim: 8
  v_head_dim: 16
  rope_parameters:
    rope_theta: 10000
  index_n_heads: 4
  index_head_dim: 16
  index_topk: 32
  n_routed_experts: 8
  num_experts_per_tok: 2
  moe_intermediate_size: 32
  num_nextn_predict_layers: 1

data:
  path: python:stdlib # This is a demonstration, on the running Python's own sources.
  seq_len: 64

batch:
  size: 16
  microbatches: 4

mesh:
  stage: auto

optimizer:
  learning_rate: 5e-3
  warmup_steps: 20

# The defaults suit a long run at a low rate. Here the routers would outrun them, and one expert take most tokens.
loss:
  balance_weight: 1e-2
  expert_bias_rate: 5e-3

eval:
  every: 100

checkpoint:
  every: 100
