"""A model that reads its files as it runs gives an error once they change, and never another model's tokens."""

import os

import pytest
from support.checkpoints import small_model

from jax_moe_offload import PoolError, load


def test_an_ngram_table_whose_file_is_cut_short_fails_the_pool(tmp_path):
    small_model("qwen4_exp").save_pretrained(tmp_path)
    with pytest.raises(PoolError, match=r"model\.safetensors ends before byte"), load(tmp_path, max_context=16) as llm:
        assert llm.logits([1, 2, 3]).any()
        os.truncate(tmp_path / "model.safetensors", 0)  # as `cp` begins
        llm.logits([1, 2, 4])
        pytest.fail("it gave logits")
