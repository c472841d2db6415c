"""HTTP only. `api` reads requests and writes replies, and the engine decodes."""
