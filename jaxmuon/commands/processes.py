"""Joins the processes that the flags describe, and loads a config in all of them."""

import functools
from argparse import Namespace
from collections.abc import Sequence

from jaxmuon.training.cluster.launch import Join, join_by_hand, join_cluster, load_together
from jaxmuon.training.config.files import load_config, outline_layout
from jaxmuon.training.config.settings import Config


def joining(arguments: Namespace) -> Join | None:
    """None for a process on its own."""
    explicit = arguments.coordinator, arguments.processes, arguments.process_id
    if explicit != (None, None, None):
        return lambda asked: join_by_hand(asked, *explicit)
    return join_cluster if arguments.distributed else None


def load_config_together(name: str, overrides: Sequence[str], arguments: Namespace) -> tuple[Config, int | None]:
    """The config, and the number of processes if that is known."""
    load = functools.partial(load_config, name, overrides)
    outline = functools.partial(outline_layout, name, overrides)
    return load_together(load, outline, joining(arguments))
