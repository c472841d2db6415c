"""Block drafters (DFlash and DSpark) draft a whole chain in one pass."""
