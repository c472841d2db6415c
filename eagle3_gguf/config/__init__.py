"""The settings of an engine and of a request, checked before anything is loaded."""
