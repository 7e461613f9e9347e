"""The operations around the experts. Each module has the operation, its plain JAX `reference`, and one `supports()`
that says when a native kernel takes its place. So a block never asks what device it is on.

In a decode step, every one of them gives a row the same bits whatever the rows beside it.
"""
