"""Starting and finding a supervisor, from gunicorn's master or the user's script."""
