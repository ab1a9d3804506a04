"""The shapes of models' hidden matrices."""

Shapes = dict[str, tuple[int, ...]]


def gpt2_small(layers: int = 12) -> Shapes:
    """Every matrix is a leaf of its own."""
    layer = {"qkv": (768, 2304), "out": (768, 768), "up": (768, 3072), "down": (3072, 768)}
    return {f"{index}.{name}": shape for index in range(layers) for name, shape in layer.items()}


def glm5_layer(shrink: int = 1, experts: int = 256) -> Shapes:
    """One mixture-of-experts layer, with each side divided by `shrink`."""
    single = {
        "q_a": (6144, 2048),
        "q_b": (2048, 16384),
        "kv_a": (6144, 576),
        "kv_b": (512, 28672),
        "o": (16384, 6144),
        "indexer_q": (2048, 4096),
        "indexer_k": (6144, 128),
        "indexer_weights": (6144, 32),
    }
    expert = {"gate": (6144, 2048), "up": (6144, 2048), "down": (2048, 6144)}
    shapes = single | {f"shared_{name}": shape for name, shape in expert.items()}
    shapes |= {f"experts_{name}": (experts, *shape) for name, shape in expert.items()}
    return {name: (*shape[:-2], shape[-2] // shrink, shape[-1] // shrink) for name, shape in shapes.items()}


def many_small(layers: int = 32) -> Shapes:
    layer = {"qkv": (64, 192), "out": (64, 64), "up": (64, 256), "down": (256, 64)}
    return {f"{index}.{name}": shape for index in range(layers) for name, shape in layer.items()}
