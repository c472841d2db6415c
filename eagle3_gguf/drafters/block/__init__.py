"""Block drafters (DFlash and DSpark), which draft a whole chain in one pass."""
