"""The settings that a wrong key may have meant. A look-alike that means something else is worse than no suggestion."""

import difflib
from collections.abc import Collection

# What transformers, Megatron, torchtitan, MaxText, Levanter and nanoGPT call the same thing.
_SYNONYMS = {
    "steps": "max_steps num_steps total_steps train_steps num_train_steps training_steps max_iters train_iters",
    "tokens": "num_tokens total_tokens train_tokens token_budget",
    "epochs": "num_epochs n_epochs max_epochs num_train_epochs",
    "output_dir": "out_dir run_dir save_dir checkpoint_dir checkpoint.dir checkpoint.folder checkpoint.path",
    "init_from": "resume_from resume_from_checkpoint load_checkpoint load_from initialize_from checkpoint.load",
    "seed": "random_seed",
    "dtype": "precision mixed_precision compute_dtype torch_dtype bf16 model.dtype",
    "model.pretrained": "model_name model_name_or_path from_pretrained model.name model.name_or_path model.path",
    "model.model_type": "model.type model.family model.architecture",
    "model.num_hidden_layers": "num_layers n_layers n_layer",
    "model.hidden_size": "d_model n_embd hidden_dim",
    "model.num_attention_heads": "num_heads n_heads n_head",
    "model.num_key_value_heads": "num_kv_heads n_kv_heads",
    "model.n_routed_experts": "num_experts n_experts num_local_experts",
    "model.num_experts": "n_routed_experts n_experts num_local_experts",
    "data.path": "dataset dataset_path train_file train_data data_files data_dir data.file data.files data.train",
    "data.tokenizer": "tokenizer_name tokenizer_path",
    "data.text_key": "text_column text_field dataset_text_field",
    "data.seq_len": "seq_length sequence_length max_seq_len max_seq_length max_length context_length block_size",
    "data.held_out": "val_split validation_split val_fraction test_size",
    "data.mask_documents": "document_masking reset_attention_mask",
    "batch.size": "global_batch_size train_batch_size",
    "batch.microbatches": "num_microbatches gradient_accumulation_steps grad_accum grad_accum_steps",
    "mesh.stage": "pp pipeline_parallel_size pipeline_model_parallel_size num_stages",
    "mesh.data": "dp data_parallel_size",
    "mesh.context": "cp context_parallel_size",
    "mesh.tensor": "tp tensor_parallel_size tensor_model_parallel_size",
    "mesh.expert": "ep expert_parallel_size expert_model_parallel_size",
    "pipeline.recompute": "remat remat_policy gradient_checkpointing activation_checkpointing",
    "optimizer.name": "optim optimizer.type",
    "optimizer.learning_rate": "lr max_lr peak_lr muon_lr muon_learning_rate",
    "optimizer.adam_learning_rate": "adam_lr adamw_lr",
    "optimizer.schedule": "schedule scheduler lr_schedule lr_scheduler lr_scheduler_type lr_decay_style",
    "optimizer.warmup_steps": "warmup warmup_iters lr_warmup_iters num_warmup_steps",
    "optimizer.decay_fraction": "decay_ratio cooldown_fraction",
    "optimizer.final_lr_fraction": "min_lr_ratio min_lr_factor",
    "optimizer.weight_decay": "wd",
    "optimizer.clip_norm": "grad_clip clip_grad gradient_clipping max_grad_norm grad_clip_norm max_norm",
    "optimizer.adam_b1": "betas beta1 b1 adam_beta1",
    "optimizer.adam_b2": "betas beta2 b2 adam_beta2",
    "optimizer.adam_eps": "adam_epsilon optimizer.eps optimizer.epsilon",
    "optimizer.newton_schulz.steps": "ns_steps",
    "optimizer.frozen": "freeze",
    "loss.balance_weight": "router_aux_loss_coef moe_aux_loss_coeff",
    "eval.every": "eval_steps eval_interval eval_freq",
    "eval.batches": "eval_iters eval_steps",
    "eval.data": "eval_dataset validation_file val_data eval.path data.validation",
    "checkpoint.every": "save_steps save_every save_interval checkpoint_interval",
    "checkpoint.keep": "save_total_limit max_to_keep keep_latest_k",
    "checkpoint.keep_every": "keep_period",
}
# These say nothing without their section: `mesh.size` is not `batch.size`.
_VAGUE = {"name", "size", "path", "data", "every", "keep", "steps", "tokens", "dtype", "eps", "scale", "format"}


def suggestions(key: str, names: Collection[str]) -> list[str]:
    """Those of the dotted `names` that are `key` in another spelling or section, or that other trainers call so."""
    key = key.lower().replace("-", "_")
    section, _, last = key.rpartition(".")
    flat = _flat(key)
    spelt_otherwise = [name for name in names if _flat(name) == flat or ("." in name and _flat(name) == last)]
    if spelt_otherwise:
        return spelt_otherwise
    synonyms = [name for name in names if {flat, last} & {*map(_flat, _SYNONYMS.get(name, "").split())}]
    if synonyms:
        return synonyms
    candidates = [name for name in names if _section(name) == section or _last(name) not in _VAGUE]
    elsewhere = [name for name in candidates if _last(name) == last]
    if elsewhere:
        return elsewhere
    # Another first word, or one more, makes another setting: `min_learning_rate` is no slip for `learning_rate`.
    alike = {word for word in map(_last, candidates) if word[:1] == last[:1] and word.count("_") == last.count("_")}
    words = difflib.get_close_matches(last, alike, cutoff=0.8)
    close = [name for name in candidates if _last(name) in words]
    return [name for name in close if _section(name) == section] or [name for name in close if "_" in _last(name)]


def _flat(key: str) -> str:
    return key.replace(".", "_")


def _section(key: str) -> str:
    return key.rpartition(".")[0]


def _last(key: str) -> str:
    return key.rpartition(".")[2]
