"""Reports a pipeline's memory and idle time."""
