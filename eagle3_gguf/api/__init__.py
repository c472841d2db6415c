"""OpenAI's requests and replies, apart from HTTP: the server and `Engine.create_completion` share them."""
