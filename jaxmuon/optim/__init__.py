"""The optimizer. Its public names are exported by `jaxmuon`."""
