"""`baton bench`: generating load for any server with OpenAI's API, and reporting on it."""
