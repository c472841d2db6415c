"""These tests cover what happens to the whole process."""
