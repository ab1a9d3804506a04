"""The default choice between Muon and AdamW, and of the axes that form a matrix. Start at `auto.py`.

A leaf's name, shape and declared axes decide. Where they leave two readings, a neighbour such as its bias may settle
which holds, and without one the leaf is refused. So training part of a model gives a weight the same rule or an error.
"""
