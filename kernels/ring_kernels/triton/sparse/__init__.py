"""`sparse_contract` in Triton: `selector` chooses keys, and `attention` attends to them."""
