"""The methods of llama-cpp-python's `Llama`, translated onto the service."""
