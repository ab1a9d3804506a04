"""The default choice between Muon and AdamW, and of the axes that form a matrix. Start at `auto.py`.

A leaf's name, shape and declared axes decide. Where they leave two readings, a neighbour such as its bias may settle
which holds, and without one the leaf is refused, or if it may well be a stack, warned of.
"""
