"""Writing the grammar that constrains a reply."""
