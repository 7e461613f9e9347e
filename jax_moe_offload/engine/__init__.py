"""Runs many requests on one model. One thread owns the device, and requests join and leave between its steps.

`scheduler` and `prefix_cache` decide what runs where, in plain Python. `runner` and `prefill` dispatch the fixed set of
`programs`. `engine` joins the two.
"""
