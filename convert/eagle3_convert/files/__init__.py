"""Reading and writing files safely, within stated limits."""
