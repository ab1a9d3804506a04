"""Embeddings, output layers and routers: the matrices that are not hidden ones, and so get AdamW."""

import collections
import functools
import re
import string

from jaxmuon.optim.base.rules import AdamW, Muon
from jaxmuon.optim.routing.convolutions import is_channels_first
from jaxmuon.optim.routing.layouts import Layouts
from jaxmuon.optim.routing.unclear import Unclear, one_of
from jaxmuon.optim.routing.weight import Keys, Model, Weight


def _pattern(*names: str) -> re.Pattern[str]:
    return re.compile("|".join(names), re.IGNORECASE)


_INPUT = _pattern(r"(?!unembed).*embed.*", r"(.*_)?embs?(_(?!proj).*)?", "wte|wpe|tok|tokens?|pos|positions?|vocab")
_OUTPUT = _pattern(
    r"(?!multi_|per_)(.*_)?(head|classifier)(_\d+)?",
    r"(?!multi)\w+(?-i:Head)(_\d+)?",
    r".*lm_?head.*",
    r"(?!pre_).*logit(s|dense).*",
    r".*(router|unembed).*",
)
_TABLES = _pattern(r"embed(s|dings?)?")
_NO_VOCABULARY = _pattern("pos|wpe|type|segment")
_MAYBE_OUTPUT = _pattern(r"(out|output|final|readout|decoder)(_?(proj|projection|layer|dense|linear))?")
_GATE = _pattern(r"(.*_)?(gate|gating)(_.*)?", "wg")
_PROJECTION = _pattern(r"w?_?([qkvo]|qkv|kv|query|key|value|gate|up|down|gate_up)(_proj)?", r"w[123]|wi(_\d)?")
_FEED_FORWARD = _pattern("mlp|ffn|feed_?forward|expert")
_MIXTURE = _pattern("moe")
_NUMBER = re.compile(r"\d+")


class Roles:
    """Tells a model's hidden matrices from the others."""

    def __init__(self, model: Model, layouts: Layouts) -> None:
        self._model = model
        self._layouts = layouts
        self._widths = functools.cache(self._inputs_and_outputs)

    def rule(self, weight: Weight) -> AdamW | Unclear | None:
        """None for a hidden matrix."""
        if is_named_as_an_end(weight) or self._is_unnamed_table(weight):
            return AdamW()
        if self._ends_a_named_module(weight) or self._is_router(weight):
            return AdamW()
        if len(weight.shape) > 2 or weight.is_scanned or self._is_in_a_block(weight):
            return None
        return AdamW() if self._follows_the_blocks(weight) else self._by_vocabulary(weight)

    def _is_unnamed_table(self, weight: Weight) -> bool:
        """Such as `embeddings/word/weight`, `embed/W_pos` or T5's `shared/weight`."""
        is_in_tables = bool(weight.parent and _TABLES.fullmatch(weight.parent[-1]))
        is_shared = weight.keys[-2:] == ("shared", "weight")
        is_dense = self._is_dense(weight) or bool(_PROJECTION.fullmatch(weight.layer))
        return (is_in_tables or is_shared) and len(weight.shape) == 2 and not is_dense

    def _is_dense(self, weight: Weight) -> bool:
        return weight.name == "kernel" or weight.equinox_class == "Linear" or self._model.bias(weight) is not None

    def _ends_a_named_module(self, weight: Weight) -> bool:
        """A module called `embedder` or `head` may hold a whole network. Only its first or last layer is meant."""
        if weight.is_in_attention or _PROJECTION.fullmatch(weight.layer):
            return False
        for depth, key in enumerate(weight.parent, 1):
            is_input = _INPUT.fullmatch(key)
            is_output = _OUTPUT.fullmatch(key)
            is_in_every_block = (
                _NUMBER.search("/".join(weight.parent[: depth - 1])) and self._repeats[_form(weight)] > 1
            )
            is_attention_head = is_in_every_block and _NUMBER.search(key)
            if not (is_input or is_output) or is_attention_head:
                continue
            n_in, n_out = self._sides(weight)
            takers, makers = self._widths(weight.parent[:depth])
            linked = makers[n_in] if is_input else takers[n_out]
            if linked <= {weight.module}:
                return True
        return False

    def _inputs_and_outputs(self, module: Keys) -> tuple[dict[int, set[Keys]], dict[int, set[Keys]]]:
        """For each width, the layers in a module that take it, and those that give it."""
        takers = collections.defaultdict(set)
        makers = collections.defaultdict(set)
        for weight in self._model.within(module):
            if is_table(weight) and _NO_VOCABULARY.search(weight.layer):  # Positions are added, and feed no layer.
                continue
            n_in, n_out = self._sides(weight)
            takers[n_in].add(weight.module)
            makers[n_out].add(weight.module)
        return takers, makers

    def _sides(self, weight: Weight) -> tuple[int, int]:
        """The widths of its input and its output."""
        rows, columns = weight.shape[-2:]
        if len(weight.shape) > 2 and is_channels_first(weight, self._model):
            return weight.shape[1], weight.shape[0]
        is_transposed = self._layouts.of(weight) == "out_in" and not is_table(weight)
        return (columns, rows) if is_transposed else (rows, columns)

    def _is_router(self, weight: Weight) -> bool:
        """A gate with a column for each expert beside it. A SwiGLU's gate has a twin of its own shape instead."""
        is_wrapped = not _GATE.fullmatch(weight.layer) and not self._model.siblings(weight)  # As `gate/Dense_0`.
        gate = weight.parent if is_wrapped else weight.module
        if not gate or not _GATE.fullmatch(gate[-1]) or weight.is_in_attention or weight.is_adapter:
            return False
        *stack, rows, columns = weight.shape
        if any(x.shape == weight.shape and _PROJECTION.fullmatch(x.layer) for x in self._model.siblings(weight)):
            return False
        mixture = gate[:-1]
        beside = [x for x in self._model.within(mixture) if x.module != weight.module]
        # Experts that have biases look like scanned layers.
        shapes = [x.shape if weight.is_scanned else x.leaf_shape for x in beside]
        stacked = [shape for shape in shapes if len(shape) > len(weight.shape)]
        for experts, width in (columns, rows), (rows, columns):
            if any(experts in shape[: len(stack) + 1] and width in shape[-2:] for shape in stacked):
                return True
        numbers = {_expert_number(x.module[len(mixture) :]) for x in beside} - {None}
        if numbers:
            return len(numbers) in (rows, columns)
        # Frozen experts may be missing from the tree.
        return not beside and not stack and bool(mixture and _MIXTURE.search(mixture[-1]))

    def _is_in_a_block(self, weight: Weight) -> bool:
        is_in_feed_forward = any(_FEED_FORWARD.search(key) for key in weight.parent)
        is_repeated = self._repeats[_form(weight)] > 1
        return is_repeated or is_in_feed_forward or weight.is_in_attention or bool(_PROJECTION.fullmatch(weight.layer))

    def _follows_the_blocks(self, weight: Weight) -> bool:
        """The one dense layer beside a network's blocks, if it takes their width and gives one that nothing has."""
        beside = [x for x in self._model.siblings(weight) if len(x.shape) == 2 and not is_table(x)]
        others = [] if beside else [x for x in self._model.matrices if x.module != weight.module]
        blocks = [x for x in others if len(x.module) > len(weight.module)]
        if not blocks or any(x.module[: len(weight.parent)] != weight.parent for x in others):
            return False
        n_in, n_out = self._sides(weight)
        return any(n_in == self._sides(x)[1] for x in blocks) and not any(n_out in x.shape for x in others)

    def _by_vocabulary(self, weight: Weight) -> AdamW | Unclear | None:
        """An output as wide as an embedding's vocabulary is a head, unless a layer beside it takes that width."""
        table = next((x for x in self._vocabularies if _gives_a_score_for_each_row(weight, x)), None)
        if table is None:
            return None
        vocabulary = table.shape[0]
        layers = [x for x in (weight, *self._model.siblings(weight)) if len(x.shape) == 2 and not is_table(x)]
        takers = [x for x in layers if x.shape == weight.shape[::-1] or self._sides(x)[0] == vocabulary]
        if not takers:
            return AdamW()
        if table.module[: len(weight.parent)] != weight.parent:
            return None
        # A hidden width equals the vocabulary, in the very module that holds the embedding.
        if _MAYBE_OUTPUT.fullmatch(weight.layer):
            return AdamW()
        makers = [x for x in layers if x.shape == weight.shape and not _MAYBE_OUTPUT.fullmatch(x.layer)]
        if len(makers) <= len(takers):
            return None
        return one_of((Muon(), "a hidden matrix"), (AdamW(), f"the output layer for {vocabulary} tokens"))

    @functools.cached_property
    def _vocabularies(self) -> list[Weight]:
        tables = [x for x in self._model.matrices if is_table(x) and not self._is_dense(x)]
        return [x for x in tables if not _NO_VOCABULARY.search("/".join(x.keys[-2:]))]

    @functools.cached_property
    def _repeats(self) -> collections.Counter:
        return collections.Counter(_form(x) for x in self._model.matrices if not is_table(x))


def is_named_as_an_end(weight: Weight) -> bool:
    """Whether its own layer is called an embedding, a head or a router."""
    return weight.equinox_class == "Embedding" or bool(
        _INPUT.fullmatch(weight.layer) or _OUTPUT.fullmatch(weight.layer)
    )


def is_table(weight: Weight) -> bool:
    """An embedding `[entries, width]`, which every library keeps that way round."""
    is_named = weight.equinox_class == "Embedding" or bool(_INPUT.fullmatch(weight.layer))
    return is_named and len(weight.shape) == 2 and not weight.is_adapter


def _gives_a_score_for_each_row(weight: Weight, table: Weight) -> bool:
    if weight.name == "kernel":
        return weight.shape[-1] == table.shape[0]
    return weight.shape in (table.shape, table.shape[::-1])


def _expert_number(keys: Keys) -> str | None:
    """From a path such as `experts/3/up` or `MLP_3/up`."""
    found = re.match(r"(?:expert|mlp|ffn)s?[/_]?(\d+)", "/".join(keys), re.IGNORECASE)
    return found and found[1]


def _form(weight: Weight) -> tuple[object, ...]:
    """What a layer has in common with its like in other numbered blocks."""
    return _NUMBER.sub("", "/".join(weight.parent)), weight.layer.lstrip(string.digits), weight.name, weight.shape
