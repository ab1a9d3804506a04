"""Joins the optimizer, the pipeline, the model and the data into a run."""
