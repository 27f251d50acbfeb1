"""Planning where each request runs, from what workers have cached and how busy they are."""
