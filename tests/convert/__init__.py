"""These tests cover `eagle3_convert`."""
