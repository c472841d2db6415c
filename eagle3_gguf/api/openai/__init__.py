"""The shapes of OpenAI's requests and replies, with llama-server's additions."""
