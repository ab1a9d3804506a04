"""Benchmarks by lm-evaluation-harness, which the extra `eval` installs. Importing this registers `--model jaxmuon`."""

from jaxmuon.harness.model import JaxmuonLM

__all__ = ["JaxmuonLM"]
