"""The kernels, loaded when one is first called. Pallas takes a second to import."""

from jaxmuon.optim.newton_schulz.symmetric import Product, Symmetric


def hopper_kernel(product: Product) -> Symmetric:
    from jaxmuon.optim.newton_schulz import kernels

    return kernels.on_hopper(product)


def tpu_kernel(product: Product) -> Symmetric:
    from jaxmuon.optim.newton_schulz import kernels

    return kernels.on_tpu(product)
