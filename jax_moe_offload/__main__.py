"""`python -m jax_moe_offload`: the same as the `jax-moe-offload` command."""

import sys

from jax_moe_offload.cli import main

sys.exit(main())
