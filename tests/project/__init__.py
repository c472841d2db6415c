"""These tests cover the project as a whole: its packaging, its portability, its scripts and real models."""
