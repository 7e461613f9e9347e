"""The operations around the experts.

Each one that has a native kernel also has a plain JAX `reference`, and a `supports()` that says when the kernel takes
its place. So a model's blocks never ask what device they are on. In a decode step, every operation gives a row the same
bits whatever the other rows of the batch.

A *step* is a decode step, in which each sequence has one token and perhaps drafts. A *chunk* is a piece of prefill, in
*segments* of one page's tokens. A *slot* is a token's place in the paged KV cache. To *turn* is to apply RoPE.
"""
