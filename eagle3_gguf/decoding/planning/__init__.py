"""This package decides, in each round, how far to draft and how much of the draft to verify.

`plan` defines the `Planner` protocol. `chain_planner` implements it with a fixed depth, and `tree_planner` by
maximising the expected tokens per unit of time. The tree planner takes acceptance probabilities from
`candidates` and `calibration`, times from `costs`, `cost_curve` and `saved_costs`, and its arithmetic from
`decisions`. `backoff` handles a drafter that is not worth its cost.
"""
