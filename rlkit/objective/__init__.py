"""The formulas of one update, as pure functions on tensors. Imports torch, and nothing of rlkit or TRL.

Shapes: a per-token tensor is (rows, tokens), right-padded, and `live` is the mask of the tokens that count. A per-row
tensor is (rows,), and a per-group one is (groups, members). An unscored reward is NaN.
"""
