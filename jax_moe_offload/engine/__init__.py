"""Runs many requests on one model. One thread owns the device, and requests join and leave between its steps.

`engine` is that thread, and `loop` is its work. `scheduler`, `prefix_cache` and `residence` decide what runs where,
in plain Python. `reader` and `span` dispatch prefill, and `runner` decode. All run the fixed set of `programs`.
"""
