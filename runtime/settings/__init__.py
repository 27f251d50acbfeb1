"""The settings of each service, and where their values come from.

- Sections such as `engine.py` and `frontend.py` define the settings. To add one, add a field with
  a docstring to a section, and run `make settings-page`.
- `commands.py` composes the sections into one class for each command.
- `sources.py` fills such a class from flags, variables and the config file.
"""
