"""A target's own multi-token prediction (MTP) head as the drafter."""
