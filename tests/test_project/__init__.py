"""The project as a whole: its imports, public names, packaging and manual."""
