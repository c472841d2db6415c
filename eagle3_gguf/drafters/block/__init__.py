"""Block drafters (DFlash, DFlash2, DSpark and LiLiCorr) draft every depth in one pass."""
