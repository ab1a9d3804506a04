"""GLM-5's training loss for one sequence, in float64 NumPy with loops, from a Hugging Face folder.

It shares no code with the package. It covers neither YaRN nor expert groups, which the recorded models do.
"""

import json

import numpy as np
import safetensors.numpy


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def cross_entropy(logits, targets):
    return -np.mean([np.log(softmax(row)[target]) for row, target in zip(logits, targets, strict=True)])


class NumpyGlm5:
    def __init__(self, folder, depths=1, mtp_input="before_norm", **changes):
        self.depths, self.mtp_input = depths, mtp_input
        self.largest_logits = {}  # Of each head of each layer, over all calls.
        self.config = json.loads((folder / "config.json").read_text()) | changes
        tensors = safetensors.numpy.load_file(folder / "model.safetensors")
        self.w = {name.removeprefix("model.").removesuffix(".weight"): np.float64(t) for name, t in tensors.items()}

    def terms(self, tokens):
        """Returns the loss terms before their weights, and each layer's expert load."""
        terms, loads = {"indexer_loss": 0, "balance_loss": 0}, {}
        embed, layers = self.w["embed_tokens"], self.config["num_hidden_layers"]
        head = self.w.get("lm_head", embed)
        h = embed[tokens[:-1]]
        for n in range(layers):
            h = self.layer(n, h, terms, loads)
        normed = self.rms(h, "norm")
        terms["lm_loss"] = cross_entropy(normed @ head.T, tokens[1:])
        if self.config["num_nextn_predict_layers"]:
            at, terms["mtp_loss"] = f"layers.{layers}.", 0
            for depth in range(1, self.depths + 1):
                ahead = embed[[*tokens[depth:-1], *[0] * depth]]
                previous = {"before_norm": h, "after_norm": normed}[self.mtp_input]
                both = np.hstack([self.rms(ahead, at + "enorm"), self.rms(previous, at + "hnorm")])
                h = self.layer(layers, both @ self.w[at + "eh_proj"].T, terms, loads)
                normed = self.rms(h, at + "shared_head.norm")
                logits = normed @ head.T
                terms["mtp_loss"] += cross_entropy(logits[:-depth], tokens[depth + 1 :]) / self.depths
        return terms, loads

    def layer(self, n, h, terms, loads):
        at = f"layers.{n}."
        attended, indexer_loss = self.attention(self.rms(h, at + "input_layernorm"), at + "self_attn.")
        terms["indexer_loss"] += indexer_loss
        h = h + attended
        x = self.rms(h, at + "post_attention_layernorm")
        if at + "mlp.gate" not in self.w:
            return h + self.ffn(x, at + "mlp.")
        mixed, balance_loss, load = self.moe(x, at + "mlp.")
        loads[n] = loads.get(n, 0) + load
        terms["balance_loss"] += balance_loss
        return h + mixed

    def attention(self, x, at):
        c, w, length = self.config, self.w, len(x)
        heads, nope, rank = c["num_attention_heads"], c["qk_nope_head_dim"], c["kv_lora_rank"]
        cq = self.rms(x @ w[at + "q_a_proj"].T, at + "q_a_layernorm", 1e-6)
        q = self.rope((cq @ w[at + "q_b_proj"].T).reshape(length, heads, -1), start=nope)
        latent = self.rope(x @ w[at + "kv_a_proj_with_mqa"].T, start=rank)
        kv = self.rms(latent[:, :rank], at + "kv_a_layernorm", 1e-6) @ w[at + "kv_b_proj"].T
        kv, scores = kv.reshape(length, heads, -1), self.index_scores(x, cq, at + "indexer.")
        outputs, divergences = [], []
        for t in range(length):
            keys = np.argsort(-scores[t, : t + 1], kind="stable")[: c["index_topk"]]
            logits = (
                np.einsum("hd,shd->hs", q[t, :, :nope], kv[keys, :, :nope]) + q[t, :, nope:] @ latent[keys, rank:].T
            )
            logits /= np.sqrt(q.shape[-1])
            self.largest_logits[at] = np.maximum(self.largest_logits.get(at, -np.inf), logits.max(-1))
            attention = softmax(logits)
            outputs.append(np.einsum("hs,shd->hd", attention, kv[keys, :, nope:]).ravel())
            target = attention.mean(0)
            divergences.append(np.sum(target * np.log(target / softmax(scores[t, keys]))))
        return np.array(outputs) @ w[at + "o_proj"].T, np.mean(divergences)

    def index_scores(self, x, cq, at):
        w, heads = self.w, self.config["index_n_heads"]
        q = self.rope((cq @ w[at + "wq_b"].T).reshape(len(x), heads, -1), start=0)
        k = x @ w[at + "wk"].T
        k = self.rms(k - k.mean(-1, keepdims=True), at + "k_norm", 1e-6) + w[at + "k_norm.bias"]
        matches = np.maximum(q @ self.rope(k, start=0).T, 0)
        return np.einsum("tj,tjs->ts", x @ w[at + "weights_proj"].T, matches) / np.sqrt(heads * q.shape[-1])

    def moe(self, x, at):
        count, chosen = self.config["n_routed_experts"], self.config["num_experts_per_tok"]
        affinity = 1 / (1 + np.exp(-x @ self.w[at + "gate"].T))
        output, load = self.ffn(x, at + "shared_experts."), np.zeros(count)
        for t, p in enumerate(affinity):
            experts = np.argsort(-(p + self.w[at + "gate.e_score_correction_bias"]))[:chosen]
            for e in experts:
                gate = self.config["routed_scaling_factor"] * p[e] / p[experts].sum()
                output[t] += gate * self.ffn(x[t], f"{at}experts.{e}.")
                load[e] += 1
        share = (affinity / affinity.sum(-1, keepdims=True)).mean(0)
        return output, np.sum(count / (chosen * len(x)) * load * share), load

    def ffn(self, x, at):
        gate = x @ self.w[at + "gate_proj"].T
        return (gate / (1 + np.exp(-gate)) * (x @ self.w[at + "up_proj"].T)) @ self.w[at + "down_proj"].T

    def rms(self, x, name, eps=None):
        return self.w[name] * x / np.sqrt(np.mean(x**2, -1, keepdims=True) + (eps or self.config["rms_norm_eps"]))

    def rope(self, x, start):
        dim, turned = self.config["qk_rope_head_dim"], x.copy()
        for t, j in np.ndindex(len(x), dim // 2):
            u, v = start + 2 * j, start + 2 * j + 1
            angle = t * self.config["rope_parameters"]["rope_theta"] ** (-2 * j / dim)
            z = (x[t, ..., u] + 1j * x[t, ..., v]) * np.exp(1j * angle)
            turned[t, ..., u], turned[t, ..., v] = z.real, z.imag
        return turned
