"""The calls that a step makes of ops, with the model's and Muon's in one form. Nothing here compiles."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable

import jax
import jax.numpy as jnp

from jaxmuon.models.ops import (
    Errors,
    KernelCall,
    Kernels,
    Workload,
    compare_call,
    use_kernels,
    workload_of,
    worst_row_error,
)
from jaxmuon.optim.newton_schulz import PLATFORMS, Iteration, Product, Symmetric, choose, symmetric_product
from jaxmuon.training.config.ops import MUON_OP
from jaxmuon.training.step.optimizer import MUON_KERNELS, muon_matrices, newton_schulz, uses_muon_kernel
from jaxmuon.training.step.train_step import TrainStep

_FLOAT32_TOLERANCE = 1e-3
_MOST_TIMED_ENTRIES = 2**27  # Of a batch of Muon's matrices: 512 MiB, which keeps any device busy.


@dataclasses.dataclass(frozen=True)
class Call:
    """Two are equal if they would run the same program.

    Attributes:
        op: The op's name.
        kernel: The name of the kernel that takes the call, or None for the reference.
        shapes: Those of the first arguments, as text.
        identity: All else that the program depends on.
        preference: The names of all the op's kernels, in their order.
        measure: Gives the kernel's error in the forward pass and, if there is one, in the backward pass.
        tolerance: The error that rounding explains.
        workload: What to time.
        repeats: How many such workloads the call stands for.
    """

    op: str
    kernel: str | None
    shapes: str
    identity: Hashable
    preference: tuple[str, ...] = dataclasses.field(compare=False)
    measure: Callable[[], Errors] = dataclasses.field(compare=False)
    tolerance: float = dataclasses.field(compare=False)
    workload: Workload = dataclasses.field(compare=False)
    repeats: float = dataclasses.field(compare=False, default=1.0)


def step_calls(train_step: TrainStep, kernels: Kernels) -> list[Call]:
    """Those of each kind of layer and then Muon's, if the trainer had these kernels."""
    of_model = [_model_call(train_step, call) for call in train_step.dry_run_with(kernels).kernel_calls]
    return of_model + _muon_calls(train_step, kernels)


def rival_calls(train_step: TrainStep, op: str, kernels: Kernels, fewer: Kernels) -> list[Call]:
    """For each call of `op` under `kernels`, the one that does its work under `fewer`."""
    if op == MUON_OP:
        return _muon_calls(train_step, fewer)
    calls = [call for call in train_step.dry_run_with(kernels).kernel_calls if call.op.name == op]
    rivals = [call for call in train_step.dry_run_with(fewer).kernel_calls if call.op.name == op]
    if len(rivals) != len(calls):  # A layer that finds no kernel may go round the op, and that is not free.
        rivals = [_at_same_shapes(call, fewer) for call in calls]
    return [_model_call(train_step, call) for call in rivals]


def _at_same_shapes(call: KernelCall, kernels: Kernels) -> KernelCall:
    with use_kernels(kernels):
        return call._replace(kernel=call.op.kernel_for(*call.structure.unflatten(call.types), **dict(call.options)))


def _model_call(train_step: TrainStep, call: KernelCall) -> Call:
    tolerance = call.op.tolerance
    if train_step.spec.dtype == "float32":
        tolerance = min(tolerance, _FLOAT32_TOLERANCE)
    return Call(
        op=call.op.name,
        kernel=call.kernel.name if call.kernel else None,
        shapes=_describe(*(x.shape for x in call.types[:2])),
        identity=call,
        preference=tuple(kernel.name for kernel in call.op.kernels),
        measure=functools.partial(compare_call, call),
        tolerance=float(tolerance),
        workload=workload_of(call),
    )


def _muon_calls(train_step: TrainStep, kernels: Kernels) -> list[Call]:
    """A whole iteration for each shape that the kernel takes, since without it another method may be the cheapest."""
    if kernels.architecture not in MUON_KERNELS:
        return []
    name = MUON_KERNELS[kernels.architecture]
    platform = PLATFORMS["tpu" if kernels.architecture == "tpu" else "cuda"]
    calls = []
    for shape, count in muon_matrices(train_step.spec.optimizer, train_step.model).items():
        if not choose(newton_schulz(train_step.spec, kernel=True), platform, shape).kernel:
            continue
        iteration = choose(newton_schulz(train_step.spec, uses_muon_kernel(kernels)), platform, shape)
        on_each_device = math.ceil(count / train_step.mesh.size)
        batch = min(on_each_device, math.ceil(_MOST_TIMED_ENTRIES / math.prod(shape)))
        call = Call(
            op=MUON_OP,
            kernel=name if iteration.kernel else None,
            shapes=_describe(shape),
            identity=iteration,
            preference=(name,),
            measure=functools.partial(_compare_products, iteration, shape),
            tolerance=2 * float(jnp.finfo(iteration.dtype).eps),  # A result is rounded once.
            workload=Workload(functools.partial(_random_matrices, batch, shape), iteration),
            repeats=on_each_device / batch,
        )
        calls.append(call)
    return calls


def _compare_products(iteration: Iteration, shape: tuple[int, int]) -> Errors:
    """Each product of an iteration alone. In its result, the rounding of all the others would hide a small fault."""
    kernel = iteration.kernel or symmetric_product
    errors = []

    def compare(product: Product) -> Symmetric:
        got = kernel(product)
        expected = symmetric_product(product)
        # A product is symmetric only up to its operands' rounding, and a kernel may compute either of two entries.
        is_mirrored = jnp.abs(got - expected.mT) < jnp.abs(got - expected)
        errors.append(worst_row_error(got, jnp.where(is_mirrored, expected.mT, expected)))
        return expected

    dataclasses.replace(iteration, kernel=compare)(_random_matrices(2, shape))
    return jnp.stack(errors).max(keepdims=True)


def _random_matrices(count: int, shape: tuple[int, int]) -> jax.Array:
    return jax.random.normal(jax.random.key(0), (count, *shape))


def _describe(*shapes: tuple[int, ...]) -> str:
    return ", ".join("x".join(map(str, shape)) for shape in shapes)
