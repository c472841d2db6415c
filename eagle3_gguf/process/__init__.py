"""This package has all that changes the state of the whole process. `docs/process-state.md` lists it."""
