"""Files as people have them, read as rows, tokens and images. Nothing here knows of tasks or ranks."""
