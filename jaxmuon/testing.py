"""Assertions for your own tests, which catch on your own model the faults that optimizers and pipelines have had.

Each raises an `AssertionError` that names the leaf. They draw their own gradients, take several steps, and need
parameters in float32. `import jaxmuon` does not load this module.
"""

from collections.abc import Callable, Mapping
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jaxtyping import Array, PyTree

from jaxmuon.optim.base.paths import leaves_by_path, map_with_path, replace_leaves
from jaxmuon.optim.lr_ratio import resolve_ratios
from jaxmuon.optim.options.arguments import PerParameter
from jaxmuon.optim.ties import Ties, copies_of
from pipeline import Pipeline

__all__ = [
    "assert_pipeline_matches",
    "assert_ratio_scales_step_and_decay",
    "assert_same_when_jitted",
    "assert_same_when_sharded",
    "assert_same_when_stacked",
    "assert_ties_count_once",
    "assert_ties_stay_equal",
]

_STEPS = 3  # Moments matter from the second on, and a warm-up often makes the first one zero.
_TOLERANCE = 1e-3

Optimizer = optax.GradientTransformation


def assert_same_when_jitted(tx: Optimizer, params: PyTree, *, tolerance: int | float = _TOLERANCE) -> None:
    """The updates are the same under `jax.jit` as without it.

    Here and below, `tolerance` is a share of each leaf's largest entry. An accelerator orthogonalises large matrices
    in half precision, for which it must be wider.

    Example:
        >>> import jax.numpy as jnp
        >>> import jaxmuon.testing
        >>> jaxmuon.testing.assert_same_when_jitted(jaxmuon.muon(0.1), {"kernel": jnp.ones((2, 3))})
    """
    grads = _gradients(params)
    _assert_close(_updates(tx, params, grads), _updates(tx, params, grads, jit=False), tolerance, "under jit")


def assert_same_when_sharded(
    tx: Optimizer,
    params: PyTree,
    shardings: PyTree,
    *,
    plain: Optimizer | None = None,
    tolerance: int | float = _TOLERANCE,
) -> None:
    """The updates of parameters with these `shardings` are those of whole ones.

    Give the optimizer for whole ones as `plain` if `tx` itself knows the mesh, as it does with `shardings=`.

    Example:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> import jaxmuon.testing
        >>> rows = jax.NamedSharding(jax.make_mesh((1,), ("data",)), jax.P("data"))
        >>> jaxmuon.testing.assert_same_when_sharded(jaxmuon.muon(0.1), {"kernel": jnp.ones((2, 3))}, rows)
    """
    whole = jax.device_get(params)
    grads = _gradients(whole)
    sharded = _updates(tx, jax.device_put(whole, shardings), [jax.device_put(x, shardings) for x in grads])
    _assert_close(sharded, _updates(plain or tx, whole, grads), tolerance, "when sharded")


def assert_same_when_stacked(
    tx: Optimizer,
    params: PyTree,
    stacked_tx: Optimizer,
    stack: Callable[[Any], PyTree],
    *,
    tolerance: int | float = _TOLERANCE,
) -> None:
    """`stacked_tx` gives `stack(params)` the stacked updates that `tx` gives the layers one by one.

    `stack` may be a pipeline's, or your own function from separate layers to scanned ones.

    Example:
        >>> import jax.numpy as jnp
        >>> import jaxmuon.testing
        >>> layers, tx = [jnp.ones((2, 3)), jnp.ones((2, 3))], jaxmuon.muon(0.1)
        >>> jaxmuon.testing.assert_same_when_stacked(tx, layers, tx, jnp.stack)
    """
    grads = _gradients(params)
    stacked = _updates(stacked_tx, stack(params), [stack(x) for x in grads])
    _assert_close(stacked, [stack(x) for x in _updates(tx, params, grads)], tolerance, "when stacked")


def assert_ratio_scales_step_and_decay(
    make_tx: Callable[[PerParameter], Optimizer],
    params: PyTree,
    lr_ratio: PerParameter,
    *,
    tolerance: int | float = _TOLERANCE,
) -> None:
    """The updates of `make_tx(lr_ratio)` are those of `make_tx(1.0)` times each weight's ratio.

    So are those for gradients of zero, which leave the weight decay alone.

    Example:
        >>> import jax.numpy as jnp
        >>> import jaxmuon.testing
        >>> params = {"kernel": jnp.ones((2, 3)), "bias": jnp.ones(3)}
        >>> def make_tx(lr_ratio):
        ...     return jaxmuon.muon(0.1, lr_ratio=lr_ratio)
        >>> jaxmuon.testing.assert_ratio_scales_step_and_decay(make_tx, params, {"*bias": 0.5})
    """
    weights = jax.tree.map(lambda weight: jnp.abs(weight) + 1, params)  # Zeros would have no decay to scale.
    ratios = [resolve_ratios(lr_ratio, params, np.int32(step)) for step in range(_STEPS)]
    grads = _gradients(params)
    for part, gradients in {"step": grads, "decay": jax.tree.map(np.zeros_like, grads)}.items():
        expected = jax.tree.map(jnp.multiply, _updates(make_tx(1.0), weights, gradients), ratios)
        _assert_close(_updates(make_tx(lr_ratio), weights, gradients), expected, tolerance, f"in its {part}")


def assert_ties_stay_equal(tx: Optimizer, params: PyTree, ties: Ties) -> None:
    """The copies of a weight start equal, and get the very same updates.

    Example:
        >>> import jax.numpy as jnp
        >>> import jaxmuon.testing
        >>> params, ties = {"embed": jnp.ones((3, 2)), "out": jnp.ones((3, 2))}, jaxmuon.Ties([["embed", "out"]])
        >>> jaxmuon.testing.assert_ties_stay_equal(jaxmuon.tied(jaxmuon.muon(0.1), ties), params, ties)
    """
    _assert_close([params], [_from_owners(params, ties)], 0, "from its owner at the start")
    grads = [_from_owners(x, ties) if ties.synced else x for x in _gradients(params)]
    updates = _updates(tx, params, grads)
    _assert_close(updates, [_from_owners(x, ties) for x in updates], 0, "from its owner's update")


def assert_ties_count_once(
    norm: Callable[[Any], Array], params: PyTree, ties: Ties, *, tolerance: int | float = _TOLERANCE
) -> None:
    """`norm(grads)`, the function by which you clip or log, counts each weight's whole gradient once.

    Example:
        >>> import jax.numpy as jnp
        >>> import jaxmuon.testing
        >>> params, ties = {"embed": jnp.ones((3, 2)), "out": jnp.ones((3, 2))}, jaxmuon.Ties([["embed", "out"]])
        >>> jaxmuon.testing.assert_ties_count_once(lambda grads: jaxmuon.global_norm(grads, ties), params, ties)
    """
    copies = copies_of(ties)
    drawn = _gradients(params)[0]
    for group in ties.groups:
        owner = group[0]
        own_copies = [path for path, copy in copies.items() if copy.owner == owner]
        # One weight at a time, or a large model's other weights would hide it. Equal shares make the plainest error.
        alone = map_with_path(lambda path, x, owner=owner: x if path == owner else np.zeros_like(x), drawn)
        share = np.linalg.norm(np.float64(leaves_by_path(alone)[owner]))
        expected = share if ties.synced else share * (1 + len(own_copies))
        found = float(norm(_from_owners(alone, ties)))
        if not abs(found - expected) <= tolerance * expected:
            raise AssertionError(f"The norm of {owner} with its copies is {found / expected:.3g} times the weight's.")


def assert_pipeline_matches(
    pipe: Pipeline,
    model: nnx.Module,
    loss_fn: Callable[[Any], Array],
    inputs: PyTree,
    targets: PyTree,
    *,
    broadcast: Mapping[str, PyTree] | None = None,
    tolerance: int | float = _TOLERANCE,
) -> None:
    """The pipeline gives this batch the loss and the gradients that `loss_fn(model)` has without one.

    `model` holds the pipeline's layers under the same paths, as `nnx.Sequential(*layers)` does for a list. Call its
    `eval()` first if it has dropout.

    Example:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> from flax import nnx
        >>> import jaxmuon.testing
        >>> import pipeline
        >>> model, x = nnx.Sequential(nnx.Linear(2, 2, rngs=nnx.Rngs(0))), jnp.ones((4, 2))
        >>> def error(y, targets):
        ...     return jnp.mean((y - targets) ** 2)
        >>> mesh = jax.make_mesh((1,), ("stage",), (jax.sharding.AxisType.Auto,))
        >>> pipe = pipeline.Pipeline(list(model.layers), error, mesh, microbatches=2)
        >>> jaxmuon.testing.assert_pipeline_matches(pipe, model, lambda model: error(model(x), x), x, x)
    """
    (loss, _), grads = pipe.value_and_grad(pipe.params(), inputs, targets, state=pipe.state(), broadcast=broadcast)
    expected_loss, expected_grads = nnx.value_and_grad(loss_fn)(nnx.clone(model))
    _assert_close([{"The loss": loss}], [{"The loss": expected_loss}], tolerance, "in the pipeline")

    # The two may name a tied weight after different uses, so it is found by its identity.
    by_path = leaves_by_path(pipe.unstack(grads))
    boxes = {"/".join(map(str, keys)): box for keys, box in nnx.to_flat_state(nnx.state(model, nnx.Param))}
    own_paths = {id(box): path for path, box in boxes.items()}
    found = {own_paths.get(id(_variable_at(model, path)), path): grad for path, grad in by_path.items()}
    expected = leaves_by_path(expected_grads)
    # A gradient that is zero but for rounding, as that of a key's bias is, has no scale of its own.
    floor = 1e-3 * max(float(jnp.abs(x).max(initial=0)) for x in expected.values())
    _assert_close([found], [expected], tolerance, "in its gradient", floor)


def _variable_at(model: Any, path: str) -> Any:
    for key in path.split("/"):
        is_item = key.isdecimal() or isinstance(model, Mapping)
        model = model[int(key) if key.isdecimal() else key] if is_item else getattr(model, key, None)
    return model


def _gradients(params: PyTree) -> list[PyTree]:
    """For each step. Leaves differ in size by factors of ten, which shows when one is mixed with another."""
    random = np.random.default_rng(0)

    def draw(path: str, weight: Any) -> np.ndarray:
        if jnp.result_type(weight) not in (jnp.float32, jnp.float64):
            raise ValueError(f"These assertions need float32 parameters, but {path} is {jnp.result_type(weight)}.")
        return np.asarray(10 ** random.uniform(-2, 0) * random.standard_normal(jnp.shape(weight)), np.float32)

    return [map_with_path(draw, params) for _ in range(_STEPS)]


def _updates(tx: Optimizer, params: PyTree, grads: list[PyTree], jit: bool = True) -> list[PyTree]:
    """The weights are held still, so that a difference in one step does not spread to the next."""
    update = jax.jit(tx.update) if jit else tx.update
    state = tx.init(params)
    results = []
    for gradients in grads:
        updates, state = update(gradients, state, params)
        results.append(updates)
    return results


def _from_owners(tree: PyTree, ties: Ties) -> PyTree:
    leaves = leaves_by_path(tree)
    values = {path: leaves[x.owner].mT if x.is_transposed else leaves[x.owner] for path, x in copies_of(ties).items()}
    return replace_leaves(tree, values)


def _assert_close(
    found: list[PyTree], expected: list[PyTree], tolerance: int | float, how: str, floor: int | float = 0
) -> None:
    for found_tree, expected_tree in zip(found, expected, strict=True):
        leaves, wanted = (leaves_by_path(jax.device_get(tree)) for tree in (found_tree, expected_tree))
        chex.assert_trees_all_equal_shapes(leaves, wanted)
        for path, value in wanted.items():
            error = np.abs(leaves[path] - value).max(initial=0)
            size = max(np.abs(value).max(initial=0), floor)
            if not error <= tolerance * size:  # A NaN fails too.
                raise AssertionError(f"{path or 'The weight'} differs {how}: by {error:.3g}, at a size of {size:.3g}.")
