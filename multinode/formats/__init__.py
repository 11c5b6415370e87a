"""Read the user's data files as rows, tokens and images. Nothing here knows of tasks or ranks."""
